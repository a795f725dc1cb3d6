// The handle of a collective, which behaves like NCCL's.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/StreamGuard.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include <functional>

#include "device.h"

namespace sim {

// The part of an operation that is left when its call returns.
struct Remainder {
  std::function<bool()> is_ready;
  std::function<void()> finish;
  // A collective has its place in the stream from the start, and whatever touches its results
  // finishes it. A receive has neither.
  bool is_round = false;
};

class Work final : public c10d::Work {
 public:
  Work(int rank, c10d::OpType type, c10::Stream stream, std::vector<at::Tensor> inputs,
       std::vector<at::Tensor> outputs, Remainder remainder = {})
      : c10d::Work(rank, type),
        stream_(stream),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        remainder_(std::move(remainder)),
        done_(record_event(stream)) {}

  bool isCompleted() override {
    if (remainder_.is_ready && !remainder_.is_ready()) {
      return false;
    }
    settle();
    host_waits(done_);
    return true;
  }

  // Orders the current stream after the operation; the host does not wait for the device.
  void synchronize() override {
    settle();
    stream_waits(current_stream(stream_.device()), done_);
    inputs_.clear();
  }

  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    c10d::Work::synchronize(); // takes the work off the list of unwaited collectives
    return true;
  }

  void blockCurrentStream() override {
    synchronize();
  }

  std::vector<at::Tensor> result() override {
    return outputs_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    if (!remainder_.is_round) {
      settle();
    }
    auto future = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::vector<c10::Device>{stream_.device()});
    const c10::StreamGuard on_stream(stream_);
    future->markCompleted(outputs_);
    return future;
  }

 private:
  void settle() {
    if (remainder_.finish) {
      const c10::StreamGuard on_stream(stream_);
      remainder_.finish();
      if (!std::exchange(remainder_, {}).is_round) {
        done_ = record_event(stream_);
      }
    }
  }

  const c10::Stream stream_;
  std::vector<at::Tensor> inputs_; // kept alive until someone waits
  const std::vector<at::Tensor> outputs_;
  Remainder remainder_;
  Event done_;
};

} // namespace sim
