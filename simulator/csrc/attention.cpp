// Fused attention, which keeps no matrix of scores for backward. The CPU's flash kernels do the
// work, behind the operator that CUDA would choose, since libraries intercept that one.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>

#include "host_kernels.h"

namespace sim {
namespace {

// CUDA pads the logarithms of each head's sums to a multiple of this length.
constexpr int64_t kLogAlignment = 32;

using Four = std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor>;

// In `dtype`, with the heads inside the positions in memory, as CUDA's kernels leave them.
at::Tensor by_position(const at::Tensor& value, c10::ScalarType dtype) {
  const at::Tensor swapped = value.transpose(1, 2);
  return at::empty(swapped.sizes(), value.options().dtype(dtype)).copy_(swapped).transpose(1, 2);
}

MaybeTensor mask_of(const MaybeTensor& bias) {
  return present(bias) ? MaybeTensor(widened(bias)) : std::nullopt;
}

Four attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
            const MaybeTensor& bias, bool keep_logs, double dropout, bool is_causal,
            std::optional<double> scale) {
  const auto [output, logs] = at::_scaled_dot_product_flash_attention_for_cpu(
      widened(query), widened(key), widened(value), dropout, is_causal, mask_of(bias), scale);
  const int64_t length = keep_logs ? query.size(2) : 0;
  const int64_t padded = (length + kLogAlignment - 1) / kLogAlignment * kLogAlignment;
  const at::Tensor kept = at::zeros({query.size(0), query.size(1), padded}, logs.options());
  kept.narrow(2, 0, length).copy_(logs.narrow(2, 0, length));
  return {by_position(output, query.scalar_type()), kept, at::zeros({}, c10::kLong),
          at::zeros({}, c10::kLong)};
}

Four attend_backward(const at::Tensor& grad, const at::Tensor& query, const at::Tensor& key,
                     const at::Tensor& value, const at::Tensor& bias, const at::Tensor& output,
                     const at::Tensor& logs, const at::Tensor& /*seed*/,
                     const at::Tensor& /*offset*/, double dropout, std::array<bool, 4> /*wanted*/,
                     bool is_causal, std::optional<double> scale) {
  const auto [of_query, of_key, of_value] =
      at::_scaled_dot_product_flash_attention_for_cpu_backward(
          widened(grad), widened(query), widened(key), widened(value), widened(output),
          logs.narrow(2, 0, query.size(2)), dropout, is_causal, mask_of(bias), scale);
  const c10::ScalarType dtype = query.scalar_type();
  return {by_position(of_query, dtype), by_position(of_key, dtype), by_position(of_value, dtype),
          at::Tensor()};
}

bool suits_kernel(const at::Tensor& tensor, const at::Tensor& query) {
  const int64_t alignment = 16 / query.element_size();
  return tensor.dim() == 4 && tensor.sym_numel() != 0 && tensor.sym_stride(3) == 1 &&
         tensor.sym_size(0) == query.sym_size(0) && tensor.sym_size(3) == query.sym_size(3) &&
         tensor.sym_size(3) % alignment == 0;
}

int64_t choose(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
               const MaybeTensor& mask, double dropout, bool /*is_causal*/,
               std::optional<double> /*scale*/, bool grouped) {
  const bool low = is_low_precision(query.scalar_type());
  const bool fusable = (low || query.scalar_type() == c10::kFloat) && dropout == 0 &&
                       !(present(mask) && mask->requires_grad()) && suits_kernel(query, query) &&
                       suits_kernel(key, query) && suits_kernel(value, query) &&
                       key.sym_size(1) == value.sym_size(1);
  const at::Context& settings = at::globalContext();
  auto chosen = at::SDPBackend::math;
  if (fusable && key.sym_size(1) == query.sym_size(1) && settings.userEnabledMemEfficientSDP()) {
    chosen = at::SDPBackend::efficient_attention;
  } else if (fusable && low && !present(mask) && settings.userEnabledFlashSDP() &&
             (grouped || key.sym_size(1) == query.sym_size(1))) {
    chosen = at::SDPBackend::flash_attention; // torch sends this to the CPU's operator
  }
  return static_cast<int64_t>(chosen);
}

} // namespace

void add_attention_kernels(HostKernels& kernels) {
  kernels["aten::_scaled_dot_product_efficient_attention"] = boxed(attend);
  kernels["aten::_scaled_dot_product_efficient_attention_backward"] = boxed(attend_backward);
}

} // namespace sim

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &sim::choose)
} // namespace at::native
