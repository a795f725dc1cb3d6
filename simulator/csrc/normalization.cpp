// Normalisation with CUDA's dtype rules, and the five operators behind SyncBatchNorm.
// Statistics are fp32 when the input is fp16 or bf16.
#include <ATen/TensorOperators.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>
#include <ATen/ops/var_mean.h>

#include "host_kernels.h"

namespace sim {
namespace {

using at::Tensor;
using TwoTensors = std::tuple<Tensor, Tensor>;
using ThreeTensors = std::tuple<Tensor, Tensor, Tensor>;

ThreeTensors layer_norm(const Tensor& input, at::IntArrayRef shape, const MaybeTensor& weight,
                        const MaybeTensor& bias, double eps) {
  const c10::ScalarType dtype = input.scalar_type();
  check_dtype("weight", weight, dtype);
  check_dtype("bias", bias, dtype);
  const auto [output, mean, invstd] =
      at::native_layer_norm(widened(input), shape, widened(weight), widened(bias), eps);
  return {output.to(dtype), mean, invstd};
}

ThreeTensors layer_norm_backward(const Tensor& grad, const Tensor& input, at::IntArrayRef shape,
                                 const Tensor& mean, const Tensor& invstd,
                                 const MaybeTensor& weight, const MaybeTensor& bias,
                                 std::array<bool, 3> wanted) {
  const c10::ScalarType dtype = input.scalar_type();
  check_dtype("weight", weight, dtype);
  const auto [grad_input, grad_weight, grad_bias] = at::native_layer_norm_backward(
      widened(grad), widened(input), shape, mean, invstd, widened(weight), widened(bias), wanted);
  return {rounded(grad_input, dtype), rounded(grad_weight, dtype), rounded(grad_bias, dtype)};
}

// The CPU kernel would also take fp32 parameters beside a low-precision input.
void group_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  check_dtype("weight", arguments[1].toOptional<Tensor>(), dtype);
  check_dtype("bias", arguments[2].toOptional<Tensor>(), dtype);
  run_cpu_kernel(op, stack);
}

// Batch norm's parameters have the input's dtype, or are fp32 beside a low-precision input.
c10::ScalarType parameter_dtype(const Tensor& input, const MaybeTensor& weight,
                                const MaybeTensor& bias = std::nullopt) {
  const MaybeTensor& first = present(weight) ? weight : bias;
  const bool mixed = is_low_precision(input.scalar_type()) && present(first) &&
                     first->scalar_type() == c10::kFloat;
  const c10::ScalarType dtype = mixed ? c10::kFloat : input.scalar_type();
  check_dtype("weight", weight, dtype);
  check_dtype("bias", bias, dtype);
  return dtype;
}

Tensor cast_like(const MaybeTensor& tensor, const Tensor& model) {
  return present(tensor) ? tensor->to(model.scalar_type()) : Tensor();
}

ThreeTensors batch_norm(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                        const MaybeTensor& running_mean, const MaybeTensor& running_var,
                        bool training, double momentum, double eps) {
  const c10::ScalarType dtype = parameter_dtype(input, weight, bias);
  // cuDNN serves these calls, and wants one dtype for parameters and running statistics.
  if (present(weight) && present(bias) && !is_low_precision(dtype) &&
      input.scalar_type() != c10::kBFloat16) {
    check_dtype("running_mean", running_mean, dtype);
    check_dtype("running_var", running_var, dtype);
  }
  const Tensor wide = widened(input);
  const Tensor new_mean = cast_like(running_mean, wide);
  const Tensor new_var = cast_like(running_var, wide);
  const auto [output, mean, invstd] = at::native_batch_norm(
      wide, widened(weight), widened(bias), new_mean, new_var, training, momentum, eps);
  if (training && new_mean.defined()) {
    running_mean->copy_(new_mean);
    running_var->copy_(new_var);
  }
  return {output.to(input.scalar_type()), mean, invstd};
}

ThreeTensors batch_norm_backward(const Tensor& grad, const Tensor& input, const MaybeTensor& weight,
                                 const MaybeTensor& running_mean, const MaybeTensor& running_var,
                                 const MaybeTensor& mean, const MaybeTensor& invstd, bool training,
                                 double eps, std::array<bool, 3> wanted) {
  const c10::ScalarType dtype = parameter_dtype(input, weight);
  const Tensor wide = widened(input);
  const auto [grad_input, grad_weight, grad_bias] = at::native_batch_norm_backward(
      widened(grad), wide, widened(weight), cast_like(running_mean, wide),
      cast_like(running_var, wide), mean, invstd, training, eps, wanted);
  return {rounded(grad_input, input.scalar_type()), rounded(grad_weight, dtype),
          rounded(grad_bias, dtype)};
}

at::DimVector all_but_channels(const Tensor& input) {
  at::DimVector dims{0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) {
    dims.push_back(dim);
  }
  return dims;
}

// Shapes one value per channel so that it broadcasts against `input`.
Tensor per_channel(const Tensor& values, const Tensor& input) {
  at::DimVector shape(input.dim(), 1);
  shape[1] = input.size(1);
  return widened(values).reshape(shape);
}

TwoTensors local_statistics(const Tensor& input, double eps) {
  const at::DimVector dims = all_but_channels(input);
  const auto [variance, mean] =
      at::var_mean(widened(input), at::IntArrayRef(dims), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

void move_average(const MaybeTensor& average, const Tensor& value, double momentum) {
  if (present(average)) {
    average->copy_(widened(average) * (1 - momentum) + value * momentum);
  }
}

// `means` and `invstds` have one row for each rank.
TwoTensors joint_statistics(const Tensor& input, const Tensor& means, const Tensor& invstds,
                            const MaybeTensor& running_mean, const MaybeTensor& running_var,
                            double momentum, double eps, const Tensor& counts) {
  const Tensor& model = present(running_mean) ? *running_mean : input;
  check_dtype("running_var", running_var, model.scalar_type());
  check_dtype("counts", counts, model.scalar_type());
  const Tensor weights = widened(counts).reshape({-1, 1});
  const Tensor total = weights.sum();
  const Tensor mean = (means * weights).sum(0) / total;
  const Tensor squares = ((invstds.pow(-2) - eps + (means - mean).square()) * weights).sum(0);
  move_average(running_mean, mean, momentum);
  move_average(running_var, squares / (total - 1), momentum);
  return {mean, (squares / total + eps).rsqrt()};
}

Tensor normalize(const Tensor& input, const MaybeTensor& weight, const MaybeTensor& bias,
                 const Tensor& mean, const Tensor& invstd, double /*eps*/) {
  parameter_dtype(input, weight, bias);
  Tensor output = (widened(input) - per_channel(mean, input)).mul_(per_channel(invstd, input));
  if (present(weight)) {
    output.mul_(per_channel(*weight, input));
  }
  if (present(bias)) {
    output.add_(per_channel(*bias, input));
  }
  return output.to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> local_gradient_sums(
    const Tensor& grad, const Tensor& input, const Tensor& mean, const Tensor& invstd,
    const MaybeTensor& weight, bool for_input, bool for_weight, bool for_bias) {
  const c10::ScalarType dtype = parameter_dtype(input, weight);
  const at::DimVector dims = all_but_channels(input);
  const Tensor wide = widened(grad);
  const Tensor sum = wide.sum(dims);
  const Tensor centered_sum = (wide * (widened(input) - per_channel(mean, input))).sum(dims);
  return {for_input ? sum : Tensor(), for_input ? centered_sum : Tensor(),
          for_weight ? (centered_sum * invstd).to(dtype) : Tensor(),
          for_bias ? sum.to(dtype, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor normalize_backward(const Tensor& grad, const Tensor& input, const Tensor& mean,
                          const Tensor& invstd, const MaybeTensor& weight, const Tensor& sum,
                          const Tensor& centered_sum, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = per_channel(centered_sum / total * invstd.square(), input);
  const Tensor scale = present(weight) ? invstd * widened(weight) : invstd;
  const Tensor centered = widened(input) - per_channel(mean, input);
  return (widened(grad) - per_channel(sum / total, input) - centered * slope)
      .mul_(per_channel(scale, input))
      .to(input.scalar_type());
}

} // namespace

void add_normalization_kernels(HostKernels& kernels) {
  kernels["aten::native_layer_norm"] = boxed(layer_norm);
  kernels["aten::native_layer_norm_backward"] = boxed(layer_norm_backward);
  kernels["aten::native_group_norm"] = group_norm;
  kernels["aten::native_batch_norm"] = boxed(batch_norm);
  kernels["aten::native_batch_norm_backward"] = boxed(batch_norm_backward);
  kernels["aten::batch_norm_stats"] = boxed(local_statistics);
  kernels["aten::batch_norm_gather_stats_with_counts"] = boxed(joint_statistics);
  kernels["aten::batch_norm_elemt"] = boxed(normalize);
  kernels["aten::batch_norm_backward_reduce"] = boxed(local_gradient_sums);
  kernels["aten::batch_norm_backward_elemt"] = boxed(normalize_backward);
}

} // namespace sim
