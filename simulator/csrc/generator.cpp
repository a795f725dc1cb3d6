#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>
#include <vector>

#include "device.h"

namespace sim {
namespace {

// CUDA's offsets are multiples of this.
constexpr uint64_t kOffsetStep = 4;

uint64_t scramble(uint64_t bits) {
  for (int round = 0; round < 3; ++round) {
    bits = (bits ^ (bits >> 32)) * 0x9E3779B97F4A7C15ULL + 1;
  }
  return bits ^ (bits >> 32);
}

class GeneratorImpl final : public c10::GeneratorImpl {
 public:
  explicit GeneratorImpl(c10::Device device)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    state_ = {seed, 0};
  }

  uint64_t current_seed() const override {
    return state_.seed;
  }

  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom());
    return state_.seed;
  }

  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetStep == 0, "the offset must be a multiple of ", kOffsetStep);
    state_.offset = offset;
  }

  uint64_t get_offset() const override {
    return state_.offset;
  }

  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    TORCH_CHECK(bytes.numel() == sizeof(State), "the state of a sim generator has ", sizeof(State),
                " bytes, not ", bytes.numel());
    std::memcpy(&state_, bytes.data(), sizeof(State));
  }

  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, c10::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state_, sizeof(State));
    return bytes.getIntrusivePtr();
  }

 private:
  struct State {
    uint64_t seed;
    uint64_t offset;
  };

  c10::GeneratorImpl* clone_impl() const override {
    auto* copy = new GeneratorImpl(device());
    copy->state_ = state_;
    return copy;
  }

  State state_{c10::default_rng_seed_val, 0};
};

} // namespace

at::Generator new_generator(c10::Device device) {
  return at::make_generator<GeneratorImpl>(device);
}

const at::Generator& default_generator(c10::Device device) {
  static const auto* generators = [] {
    auto* all = new std::vector<at::Generator>();
    for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
      all->push_back(new_generator(resolve_device(index)));
    }
    return all;
  }();
  return generators->at(device.index());
}

at::Generator draw_host_generator(const std::optional<at::Generator>& generator,
                                  c10::Device device) {
  at::Generator source = generator && generator->defined() ? *generator : default_generator(device);
  TORCH_CHECK(source.device().type() == kSim,
              "Expected a 'sim' device type for generator but found '", source.device(), "'");
  const std::lock_guard lock(source.mutex());
  const uint64_t offset = source.get_offset();
  source.set_offset(offset + kOffsetStep);
  return at::detail::createCPUGenerator(scramble(scramble(source.current_seed()) + offset));
}

} // namespace sim
