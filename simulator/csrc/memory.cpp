#include "memory.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "device.h"

namespace sim {
namespace {

// All bits set is NaN in every floating-point type, so a read of unwritten memory shows.
constexpr int kUnwritten = 0xFF;

// One allocation of device memory.
struct Block {
  c10::Storage host;
  c10::DeviceIndex device;
};

class DeviceMemory final : public c10::DeviceAllocator {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static DeviceMemory& get() {
    static auto* instance = new DeviceMemory();
    return *instance;
  }

  c10::DataPtr allocate(size_t size) override {
    c10::Storage host(c10::Storage::use_byte_size_t(), size, c10::GetDefaultCPUAllocator());
    if (size > 0) {
      std::memset(host.mutable_data(), kUnwritten, size);
    }
    return adopt(std::move(host), resolve_device());
  }

  c10::DataPtr adopt(c10::Storage host, c10::Device device) {
    if (host.nbytes() == 0) {
      return c10::DataPtr(nullptr, device);
    }
    void* address = host.mutable_data();
    races::allocated(address, device);
    const std::lock_guard lock(mutex_);
    Usage& usage = usage_[device.index()];
    usage.bytes.increase(host.nbytes());
    usage.blocks.increase(1);
    return c10::DataPtr(address, new Block{std::move(host), device.index()}, &release, device);
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }

  bool initialized() override {
    return true;
  }

  // Freed memory goes straight back to the host: there is no cache.
  void emptyCache(c10::MempoolId_t /*pool*/) override {}

  void recordStream(const c10::DataPtr& memory, c10::Stream stream) override {
    races::used_on(memory.get(), stream);
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    const std::lock_guard lock(mutex_);
    const Usage& usage = usage_of(index);
    constexpr auto all = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[all] = stats.active[all] = stats.segment[all] = usage.blocks;
    stats.allocated_bytes[all] = stats.active_bytes[all] = usage.bytes;
    stats.requested_bytes[all] = stats.reserved_bytes[all] = usage.bytes;
    return stats;
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override {
    const std::lock_guard lock(mutex_);
    usage_of(index).bytes.reset_accumulated();
    usage_of(index).blocks.reset_accumulated();
  }

  void resetPeakStats(c10::DeviceIndex index) override {
    const std::lock_guard lock(mutex_);
    usage_of(index).bytes.reset_peak();
    usage_of(index).blocks.reset_peak();
  }

 private:
  struct Usage {
    c10::CachingAllocator::Stat bytes;
    c10::CachingAllocator::Stat blocks;
  };

  Usage& usage_of(c10::DeviceIndex index) {
    return usage_[resolve_device(index).index()];
  }

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    races::freed(block->host.data());
    const std::lock_guard lock(get().mutex_);
    Usage& usage = get().usage_[block->device];
    usage.bytes.decrease(block->host.nbytes());
    usage.blocks.decrease(1);
  }

  std::mutex mutex_;
  std::array<Usage, kMaxDevices> usage_{};
};

class PinnedMemory final : public c10::Allocator {
 public:
  static PinnedMemory& get() {
    static auto* instance = new PinnedMemory();
    return *instance;
  }

  c10::DataPtr allocate(size_t size) override {
    void* address = c10::alloc_cpu(size);
    if (address != nullptr) {
      std::memset(address, kUnwritten, size);
      const std::lock_guard lock(mutex_);
      sizes_[reinterpret_cast<uintptr_t>(address)] = size;
    }
    return c10::DataPtr(address, address, &release, c10::kCPU);
  }

  void copy_data(void* destination, const void* source, size_t size) const override {
    default_copy_data(destination, source, size);
  }

  bool contains(uintptr_t address) {
    const std::lock_guard lock(mutex_);
    const auto below = sizes_.lower_bound(address);
    return below != sizes_.end() && address < below->first + below->second;
  }

 private:
  static void release(void* address) {
    races::freed(address);
    const std::lock_guard lock(get().mutex_);
    get().sizes_.erase(reinterpret_cast<uintptr_t>(address));
    c10::free_cpu(address);
  }

  std::mutex mutex_;
  std::map<uintptr_t, size_t, std::greater<>> sizes_; // by start address, highest first
};

} // namespace

c10::DeviceAllocator* device_allocator() {
  return &DeviceMemory::get();
}

c10::DataPtr adopt_memory(c10::Storage host, c10::Device device) {
  return DeviceMemory::get().adopt(std::move(host), device);
}

c10::Allocator* pinned_allocator() {
  return &PinnedMemory::get();
}

bool is_pinned(const void* address) {
  return PinnedMemory::get().contains(reinterpret_cast<uintptr_t>(address));
}

} // namespace sim
