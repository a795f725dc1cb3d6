// The asynchronous collectives whose results have yet to be written.
//
// Whatever touches such a result waits for it first, so a missing wait changes no number. Finding
// that is the race checker's job.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <vector>

namespace sim {

class Communicator;

namespace in_flight {

// The bytes from a device tensor's first element to its last. They stay valid if it is freed.
struct Span {
  explicit Span(const at::Tensor& tensor);

  c10::Storage memory;
  size_t begin, end;
};

// The rounds of `comm` up to `round` write to `outputs`.
void add(std::shared_ptr<Communicator> comm, uint64_t round, std::vector<Span> outputs);

void finish_writes_to(const at::Tensor& tensor);
void finish_all();
void forget_finished();

} // namespace in_flight
} // namespace sim
