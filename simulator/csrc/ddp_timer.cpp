// DistributedDataParallel times its steps, and warns on every rank if the device has no timer.
#include <c10/core/Device.h>
#include <c10/util/Registry.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "device.h"

namespace sim {
namespace {

struct HostClockTimer final : c10d::Timer {
  explicit HostClockTimer(c10::Device /*device*/) {}

  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto started = getTimestamp(start), ended = getTimestamp(end);
    if (!started || !ended || *ended < *started) {
      return std::nullopt;
    }
    return *ended - *started;
  }
};

using TimerRegisterer = c10::Registerer<c10::DeviceType, std::unique_ptr<c10d::Timer>, c10::Device>;
const TimerRegisterer timer(kSim, c10d::TimerRegistry(),
                            TimerRegisterer::DefaultCreator<HostClockTimer>);

} // namespace
} // namespace sim
