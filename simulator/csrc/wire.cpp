#include "wire.h"

#include <ATen/EmptyTensor.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

namespace sim {
namespace {

bool connection_lost(ssize_t result) {
  return result == 0 || (errno != EAGAIN && errno != EINTR);
}

} // namespace

Wire::Wire(c10::IntArrayRef sockets) : peers_(sockets.size()) {
  for (size_t rank = 0; rank < sockets.size(); ++rank) {
    peers_[rank].socket = static_cast<int>(sockets[rank]);
    peers_[rank].gone = sockets[rank] < 0;
  }
}

Wire::~Wire() {
  close();
}

void Wire::hang_up() {
  for (const Peer& peer : peers_) {
    if (peer.socket >= 0) {
      ::shutdown(peer.socket, SHUT_RDWR);
    }
  }
}

void Wire::start_background() {
  stop_ = has_outgoing() ? ::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK) : -1;
  if (stop_ < 0) {
    return;
  }
  background_ = std::thread([this] {
    for (eventfd_t stopped = 0; has_outgoing() && ::eventfd_read(stop_, &stopped) != 0;) {
      serve(-1);
    }
  });
}

void Wire::stop_background() {
  if (background_.joinable()) {
    ::eventfd_write(stop_, 1);
    background_.join();
    ::close(std::exchange(stop_, -1));
  }
}

bool Wire::has_outgoing() const {
  return std::ranges::any_of(peers_, [](const Peer& peer) {
    return !peer.gone && !peer.outgoing.empty();
  });
}

void Wire::close() {
  stop_background();
  for (Peer& peer : peers_) {
    if (peer.socket >= 0) {
      ::close(peer.socket);
    }
    peer = Peer();
    peer.gone = true;
  }
}

void Wire::post(int rank, Lane lane, Message message) {
  Peer& peer = peers_.at(rank);
  if (peer.socket < 0) {
    peer.arrived[lane].push_back(std::move(message));
    return;
  }
  Transfer& transfer = peer.outgoing.emplace_back();
  transfer.header = {message.payload.defined() ? message.payload.nbytes() : 0, message.host,
                     message.device, lane, {}};
  message.label.copy(transfer.header.label.data(), transfer.header.label.size() - 1);
  transfer.payload = std::move(message.payload);
  write_some(peer);
}

void Wire::flush(Deadline deadline) {
  try {
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      while (!peers_[rank].outgoing.empty()) {
        wait_for(static_cast<int>(rank), deadline);
      }
    }
  } catch (...) {
    // The payloads are about to become invalid, and half a message cannot be taken back.
    hang_up();
    for (Peer& peer : peers_) {
      peer.outgoing.clear();
    }
    throw;
  }
}

bool Wire::has(int rank, Lane lane, size_t count) {
  Peer& peer = peers_.at(rank);
  write_some(peer);
  read_some(peer);
  return peer.arrived[lane].size() >= count;
}

Message Wire::take(int rank, Lane lane, Deadline deadline) {
  std::deque<Message>& arrived = peers_.at(rank).arrived[lane];
  while (arrived.empty()) {
    wait_for(rank, deadline);
  }
  Message message = std::move(arrived.front());
  arrived.pop_front();
  return message;
}

void Wire::write_some(Peer& peer) {
  while (!peer.gone && !peer.outgoing.empty()) {
    Transfer& transfer = peer.outgoing.front();
    const size_t of_header = std::min(transfer.done, sizeof(Header));
    const size_t of_payload = transfer.done - of_header;
    const void* payload = transfer.header.size > 0 ? transfer.payload.const_data_ptr() : nullptr;
    iovec rest[] = {
        {reinterpret_cast<char*>(&transfer.header) + of_header, sizeof(Header) - of_header},
        {static_cast<char*>(const_cast<void*>(payload)) + of_payload,
         transfer.header.size - of_payload}};
    msghdr parts{};
    parts.msg_iov = rest;
    parts.msg_iovlen = 2;
    const ssize_t sent = ::sendmsg(peer.socket, &parts, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent <= 0) {
      return; // a lost connection shows when reading, after the messages that did arrive
    }
    transfer.done += sent;
    if (transfer.done == sizeof(Header) + transfer.header.size) {
      peer.outgoing.pop_front();
    }
  }
}

void Wire::read_some(Peer& peer) {
  Transfer& transfer = peer.incoming;
  while (!peer.gone) {
    ssize_t received = 0;
    if (transfer.done < sizeof(Header)) {
      received = ::recv(peer.socket, reinterpret_cast<char*>(&transfer.header) + transfer.done,
                        sizeof(Header) - transfer.done, MSG_DONTWAIT);
    } else {
      const size_t offset = transfer.done - sizeof(Header);
      received = ::recv(peer.socket, static_cast<char*>(transfer.payload.data_ptr()) + offset,
                        transfer.header.size - offset, MSG_DONTWAIT);
    }
    if (received <= 0) {
      peer.gone = connection_lost(received);
      return;
    }
    transfer.done += received;
    const Header& header = transfer.header;
    if (transfer.done == sizeof(Header)) {
      transfer.payload = at::detail::empty_cpu({static_cast<int64_t>(header.size)}, c10::kByte);
    }
    if (transfer.done >= sizeof(Header) && transfer.done == sizeof(Header) + header.size) {
      Message message{header.label.data(), header.device, transfer.payload, header.host};
      peer.arrived.at(header.lane).push_back(std::move(message));
      transfer = Transfer();
    }
  }
}

void Wire::wait_for(int rank, Deadline deadline) {
  TORCH_CHECK_WITH(DistNetworkError, !peers_[rank].gone, "Connection closed by peer: rank ", rank,
                   " of the group has exited or destroyed it");
  const auto left =
      std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  TORCH_CHECK_WITH(DistBackendError, left.count() > 0, "Timed out waiting for rank ", rank,
                   " of the group");
  serve(static_cast<int>(std::min<int64_t>(left.count(), INT_MAX)));
}

// Sleeps until some socket is ready, and serves those that are.
void Wire::serve(int milliseconds) {
  c10::SmallVector<pollfd, 8> watched;
  for (const Peer& peer : peers_) {
    const short events = peer.outgoing.empty() ? POLLIN : POLLIN | POLLOUT;
    watched.push_back({peer.gone ? -1 : peer.socket, events, 0});
  }
  watched.push_back({stop_, POLLIN, 0});
  ::poll(watched.data(), watched.size(), milliseconds);
  for (size_t i = 0; i < peers_.size(); ++i) {
    if (watched[i].revents != 0) {
      write_some(peers_[i]);
      read_some(peers_[i]);
    }
  }
}

} // namespace sim
