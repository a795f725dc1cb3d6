// Which arguments of a device operator may stay on the CPU, by CUDA's rules.
#pragma once

#include <string_view>

namespace sim {

enum class OnCpu { kNever, kIfScalar, kAlways };

// `family` is an operator's name without namespace, overload or in-place underscore.
OnCpu cpu_rule(std::string_view family, std::string_view argument);

} // namespace sim
