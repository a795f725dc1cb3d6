// Messages between the ranks of one group, over sockets that are already connected.
//
// Bytes move while a caller waits in `take` or `flush`. Both read and write on every socket, so
// ranks that send each other large messages do not deadlock. There is a thread only while a caller
// has left with more to send than the sockets take.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <chrono>
#include <deque>
#include <string>
#include <thread>
#include <vector>

namespace sim {

using Deadline = std::chrono::steady_clock::time_point;

// Messages keep their order within a lane.
enum Lane : uint8_t { kCollectiveLane, kPointToPointLane };

struct Message {
  std::string label; // what the sender is doing
  int device = -1; // the sender's device index, if it has one
  at::Tensor payload; // on the host and contiguous; arrives as bytes
  uint64_t host = 0; // the machine that the sender claims to be on
};

class Wire {
 public:
  // Takes over one socket for each rank; this rank's own entry is -1.
  explicit Wire(c10::IntArrayRef sockets);
  Wire(const Wire&) = delete;
  ~Wire();

  // The payload must not change until `flush` returns.
  void post(int rank, Lane lane, Message message);
  void flush(Deadline deadline);

  // Whether `count` messages have arrived. Does not wait.
  bool has(int rank, Lane lane, size_t count);
  Message take(int rank, Lane lane, Deadline deadline);

  // Between these two calls the posted messages go on leaving. Only `hang_up` may be called then.
  void start_background();
  void stop_background();

  // Makes all waiting fail, here and on the other ranks. May be called while another thread waits.
  void hang_up();
  void close();

 private:
  struct Header {
    uint64_t size;
    uint64_t host;
    int32_t device;
    uint32_t lane;
    std::array<char, 112> label;
  };
  struct Transfer {
    Header header{};
    at::Tensor payload;
    size_t done = 0; // bytes, the header's included
  };
  struct Peer {
    int socket = -1;
    bool gone = false;
    std::deque<Transfer> outgoing;
    Transfer incoming;
    std::array<std::deque<Message>, 2> arrived;
  };

  static void write_some(Peer& peer);
  static void read_some(Peer& peer);
  void wait_for(int rank, Deadline deadline);
  bool has_outgoing() const;
  void serve(int milliseconds);

  std::vector<Peer> peers_;
  std::thread background_;
  int stop_ = -1; // an eventfd, while the thread runs
};

} // namespace sim
