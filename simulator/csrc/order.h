// Which operation happens before which: a vector clock for each stream, and one for the host.
//
// The host's threads count as one, since autograd hands over between them. Callers hold the lock
// of races.cpp.
#pragma once

#include <c10/core/Stream.h>

#include <algorithm>
#include <unordered_map>
#include <vector>

namespace sim {

// A stream's number among those seen since the check began.
using Track = size_t;

// The `tick`th operation of a stream.
struct Position {
  Track track;
  uint64_t tick;
};

// For each stream, how many of its operations are known to be over.
class Clock {
 public:
  bool knows(Position position) const {
    return position.track < ticks_.size() && ticks_[position.track] >= position.tick;
  }

  void learn(const Clock& other) {
    ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
    for (Track track = 0; track < other.ticks_.size(); ++track) {
      ticks_[track] = std::max(ticks_[track], other.ticks_[track]);
    }
  }

  Position advance(Track track) {
    ticks_.resize(std::max(ticks_.size(), track + 1));
    return {track, ++ticks_[track]};
  }

 private:
  std::vector<uint64_t> ticks_;
};

class Order {
 public:
  Track track_of(c10::Stream stream) {
    const auto [found, is_new] = tracks_.emplace(stream, streams_.size());
    if (is_new) {
      streams_.push_back({stream, {}});
    }
    return found->second;
  }

  c10::Stream stream_of(Track track) const {
    return streams_[track].first;
  }

  // What precedes the next operation of a stream, which includes all that the host has seen end.
  Clock& clock_of(Track track) {
    streams_[track].second.learn(host);
    return streams_[track].second;
  }

  void host_learns(c10::Device device) {
    for (const auto& [stream, clock] : streams_) {
      if (stream.device() == device) {
        host.learn(clock);
      }
    }
  }

  Clock host;

 private:
  std::unordered_map<c10::Stream, Track> tracks_;
  std::vector<std::pair<c10::Stream, Clock>> streams_;
};

} // namespace sim
