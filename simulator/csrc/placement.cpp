#include "placement.h"

#include <set>
#include <utility>

namespace sim {

OnCpu cpu_rule(std::string_view family, std::string_view argument) {
  using Argument = std::pair<std::string_view, std::string_view>;

  // Elementwise operators whose CUDA kernels take any input as a 0-dim CPU tensor.
  static const std::set<std::string_view> scalar_families{
      "__ilshift__", "__irshift__", "__lshift__", "__rshift__", "add", "atan2", "bitwise_and",
      "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "clamp_max",
      "clamp_min", "copysign", "div", "eq", "floor_divide", "fmax", "fmin", "fmod", "gcd", "ge",
      "gt", "heaviside", "hypot", "lcm", "ldexp", "le", "logaddexp", "logaddexp2", "logical_and",
      "logical_or", "logical_xor", "lt", "maximum", "minimum", "mul", "ne", "nextafter", "pow",
      "remainder", "rsub", "special_xlog1py", "special_zeta", "sub", "where", "xlogy"};
  static const std::set<Argument> scalar_arguments{
      {"_fused_adagrad", "lr"}, {"_fused_adam", "lr"},   {"_fused_adamw", "lr"},
      {"_fused_sgd", "lr"},     {"addcmul", "tensor2"},  {"_index_put_impl", "values"},
      {"fill", "value"},        {"index_fill", "value"}, {"lerp", "weight"},
      {"masked_fill", "value"}};
  static const std::set<Argument> cpu_arguments{
      {"index", "indices"},
      {"_index_put_impl", "indices"},
      {"_ctc_loss", "input_lengths"},
      {"_ctc_loss", "target_lengths"},
      {"_ctc_loss_backward", "input_lengths"},
      {"_ctc_loss_backward", "target_lengths"}};

  if (cpu_arguments.contains({family, argument})) {
    return OnCpu::kAlways;
  }
  if (scalar_families.contains(family) || scalar_arguments.contains({family, argument})) {
    return OnCpu::kIfScalar;
  }
  return OnCpu::kNever;
}

} // namespace sim
