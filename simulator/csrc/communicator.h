// The data movement of one group, on host tensors.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <atomic>
#include <map>
#include <mutex>

#include "wire.h"

namespace sim {

class Communicator {
 public:
  Communicator(int rank, c10::IntArrayRef sockets, std::chrono::milliseconds timeout);

  // Every collective is one round in which each rank sends each rank a message, which may be
  // empty. Both lists have one entry for each rank, undefined where no data moves. Raises if the
  // ranks' labels or sizes disagree.
  void exchange(const std::string& label, int device, at::TensorList sends,
                at::TensorList receives);

  // Like `exchange`, but reduces what arrives into `output`, if that is defined. The order is
  // always that of the ranks, so that all ranks get the same bits.
  void reduce(const std::string& label, int device, at::TensorList sends, const at::Tensor& output,
              const c10d::ReduceOp& op);

  void send(int rank, const at::Tensor& tensor);
  void finish_sends();

  // Receives are matched with sends in the order of their tickets.
  uint64_t next_ticket(int rank);
  bool has_arrived(int rank, uint64_t ticket);
  void receive(int rank, uint64_t ticket, const at::Tensor& output);

  void set_timeout(std::chrono::milliseconds timeout);
  void close();

 private:
  struct Mailbox {
    uint64_t issued = 0;
    uint64_t taken = 0;
    std::map<uint64_t, at::Tensor> unclaimed;
  };

  std::vector<at::Tensor> round(const std::string& label, int device, at::TensorList sends);
  std::unique_lock<std::mutex> lock_open();
  Deadline deadline() const;

  const int rank_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  Wire wire_;
  uint64_t rounds_ = 0;
  std::vector<Mailbox> mailboxes_;
};

} // namespace sim
