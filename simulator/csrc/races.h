// The race checker. Outside a check each of these calls returns at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "order.h"

namespace sim {

enum class Access { kRead, kWrite };

namespace races {

// What an event knows. One from outside the running check knows nothing that matters.
struct Moment {
  uint64_t check = 0;
  Clock clock;
};

bool is_checking();

Moment moment_of(c10::Stream stream);
void stream_learns(c10::Stream stream, const Moment& moment);
void host_learns(const Moment& moment);
void host_learns(c10::Device device);

// Blocks of memory are known by their address.
void allocated(const void* block, c10::Device device);
void used_on(const void* block, c10::Stream stream); // record_stream
void freed(const void* block);

// One kernel, copy or collective. It takes its place in a stream with its first access.
class Operation {
 public:
  Operation();
  Operation(const Operation&) = delete;
  ~Operation();

  // `tensor` is on a device, or in pinned memory.
  void touch(const at::Tensor& tensor, Access access, c10::Device device);

 private:
  std::optional<size_t> index_;
};

} // namespace races
} // namespace sim
