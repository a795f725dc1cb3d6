// The data movement of one group, on host tensors.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

#include "wire.h"

namespace sim {

// What all ranks must agree on in a collective, and where this rank runs it.
struct RoundInfo {
  std::string label;
  int device; // -1 if there is no tensor
  bool async;
};

class Communicator {
 public:
  Communicator(int rank, c10::IntArrayRef sockets, std::chrono::milliseconds timeout);

  // Every collective is one round in which each rank sends each rank a message, which may be
  // empty. Both lists have one entry for each rank, undefined where no data moves. Raises if the
  // ranks' labels or sizes disagree. An asynchronous round only sends, and leaves the rest to
  // `finish`.
  void exchange(const RoundInfo& info, at::TensorList sends, at::TensorList receives);

  // Like `exchange`, but reduces what arrives into `output`, if that is defined. The order is
  // always that of the ranks, so that all ranks get the same bits.
  void reduce(RoundInfo info, at::TensorList sends, const at::Tensor& output,
              const c10d::ReduceOp& op);

  // Rounds are numbered from 1, and end in their order.
  uint64_t last_round() const;
  bool is_over(uint64_t round) const;
  bool can_finish(uint64_t round);
  void finish(uint64_t round);

  void send(int rank, const at::Tensor& tensor);
  void finish_sends();

  // Receives are matched with sends in the order of their tickets.
  uint64_t next_ticket(int rank);
  bool has_arrived(int rank, uint64_t ticket);
  void receive(int rank, uint64_t ticket, const at::Tensor& output);

  void set_timeout(std::chrono::milliseconds timeout);
  // Completes what was begun, as far as the other ranks allow.
  void drain();
  void close();

 private:
  struct Mailbox {
    uint64_t issued = 0;
    uint64_t taken = 0;
    std::map<uint64_t, at::Tensor> unclaimed;
  };

  using Delivery = std::function<void(const std::vector<at::Tensor>& payloads)>;
  struct Round {
    std::string label;
    int device;
    Delivery deliver;
  };

  // Exclusive use of the wire, which must be open.
  class Turn {
   public:
    explicit Turn(Communicator& comm);
    Turn(const Turn&) = delete;
    ~Turn();

   private:
    const std::lock_guard<std::mutex> lock_;
    Wire& wire_;
  };

  void begin(const RoundInfo& info, at::TensorList sends, Delivery deliver);
  void finish_through(uint64_t round);
  std::vector<at::Tensor> take_payloads(const Round& round);
  Deadline deadline() const;

  const int rank_;
  const uint64_t host_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<bool> closed_{false};
  std::mutex mutex_;
  Wire wire_;
  std::atomic<uint64_t> begun_{0}, ended_{0};
  std::deque<Round> open_;
  std::vector<Mailbox> mailboxes_;
};

} // namespace sim
