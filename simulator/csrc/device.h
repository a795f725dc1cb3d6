// Devices, streams and events.
//
// Every kernel has finished when its call returns, so only a wait for a whole device can block, on
// asynchronous collectives. Streams and events still have identities, and all ordering between
// them goes through the functions below.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <chrono>

#include "races.h"

namespace sim {

inline constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
inline constexpr int kMaxDevices = 64;

void register_devices(int count);
c10::DeviceIndex device_count();

// The device with an explicit, valid index; -1 means the current one.
c10::Device resolve_device(c10::DeviceIndex index = -1);

c10::Stream current_stream(c10::Device device);
c10::Stream new_stream(c10::Device device);

// A point in a stream.
struct Event {
  c10::Stream stream;
  std::chrono::steady_clock::time_point time;
  races::Moment moment;
};

Event record_event(c10::Stream stream);

// Later work on `stream` comes after `event`.
void stream_waits(c10::Stream stream, const Event& event);

// Later work of the host comes after `event`, or after all work on `device`.
void host_waits(const Event& event);
void host_waits(c10::Device device);

} // namespace sim
