#include "device.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

#include "in_flight.h"
#include "memory.h"

namespace sim {
namespace {

c10::DeviceIndex installed_devices = 0;
std::atomic<c10::StreamId> last_stream_id{0};

// As on CUDA, each thread starts on device 0 and on the default streams, whose id is 0.
thread_local c10::DeviceIndex thread_device = 0;
thread_local std::array<c10::StreamId, kMaxDevices> thread_streams{};

c10::Stream make_stream(c10::Device device, c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, resolve_device(device.index()), id);
}

struct DeviceGuardImpl final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override {
    return kSim;
  }

  c10::DeviceIndex deviceCount() const noexcept override {
    return installed_devices;
  }

  c10::Device getDevice() const override {
    return resolve_device();
  }

  void setDevice(c10::Device device) const override {
    thread_device = resolve_device(device.index()).index();
  }

  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < installed_devices) {
      thread_device = device.index();
    }
  }

  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }

  c10::Stream getStream(c10::Device device) const override {
    return current_stream(device);
  }

  c10::Stream getDefaultStream(c10::Device device) const override {
    return make_stream(device, 0);
  }

  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return new_stream(device);
  }

  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return new_stream(device);
  }

  c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream previous = current_stream(stream.device());
    thread_streams[previous.device_index()] = stream.id();
    return previous;
  }

  bool queryStream(const c10::Stream& stream) const override {
    synchronizeStream(stream);
    return true;
  }

  void synchronizeStream(const c10::Stream& stream) const override {
    host_waits(record_event(stream));
  }

  void synchronizeDevice(const c10::DeviceIndex index) const override {
    host_waits(resolve_device(index));
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex index,
              const c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(index == -1 || index == stream.device_index(), "an event of sim:",
                static_cast<int>(index), " cannot be recorded on a stream of ", stream.device());
    delete static_cast<Event*>(*event);
    *event = new Event(record_event(stream));
  }

  void block(void* event, const c10::Stream& stream) const override {
    if (event != nullptr) {
      stream_waits(stream, *static_cast<Event*>(event));
    }
  }

  bool queryEvent(void* event) const override {
    synchronizeEvent(event);
    return true;
  }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) {
      host_waits(*static_cast<Event*>(event));
    }
  }

  // Autograd calls this for a gradient that passes from one stream to another.
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    device_allocator()->recordStream(memory, stream);
  }

  double elapsedTime(void* start, void* end, const c10::DeviceIndex /*index*/) const override {
    TORCH_CHECK(start != nullptr && end != nullptr, "both events must have been recorded");
    const auto elapsed = static_cast<Event*>(end)->time - static_cast<Event*>(start)->time;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

  void destroyEvent(void* event, const c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
};

} // namespace

void register_devices(int count) {
  installed_devices = static_cast<c10::DeviceIndex>(count);
  c10::impl::DeviceGuardImplRegistrar(kSim, new DeviceGuardImpl());
}

c10::DeviceIndex device_count() {
  return installed_devices;
}

c10::Device resolve_device(c10::DeviceIndex index) {
  TORCH_CHECK(index >= -1 && index < installed_devices, "invalid device ordinal: there is no sim:",
              static_cast<int>(index), " among ", static_cast<int>(installed_devices), " devices");
  return c10::Device(kSim, index == -1 ? thread_device : index);
}

c10::Stream current_stream(c10::Device device) {
  return make_stream(device, thread_streams[resolve_device(device.index()).index()]);
}

c10::Stream new_stream(c10::Device device) {
  return make_stream(device, ++last_stream_id);
}

Event record_event(c10::Stream stream) {
  return Event{stream, std::chrono::steady_clock::now(), races::moment_of(stream)};
}

// Kernels have already run, so a stream's wait matters to the race checker alone.
void stream_waits(c10::Stream stream, const Event& event) {
  races::stream_learns(stream, event.moment);
}

void host_waits(const Event& event) {
  races::host_learns(event.moment);
  allocator_learns_of_wait(event.stream.device());
}

void host_waits(c10::Device device) {
  in_flight::finish_all();
  races::host_learns(device);
  allocator_learns_of_wait(device);
}

} // namespace sim
