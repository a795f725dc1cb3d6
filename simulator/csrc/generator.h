// Random numbers. As on CUDA, a generator's state is a seed and an offset, which DTensor edits.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>

namespace sim {

at::Generator new_generator(c10::Device device);
const at::Generator& default_generator(c10::Device device);

// Advances `generator`, or the default one of `device`, and returns a CPU generator that serves
// one operation.
at::Generator draw_host_generator(const std::optional<at::Generator>& generator,
                                  c10::Device device);

} // namespace sim
