// Device memory and pinned memory. Both are host memory with some bookkeeping.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace sim {

c10::DeviceAllocator* device_allocator();

// Turns the memory of a host storage into memory of `device`, without copying it.
c10::DataPtr adopt_memory(c10::Storage host, c10::Device device);

c10::Allocator* pinned_allocator();
bool is_pinned(const void* address);

} // namespace sim
