// Matrix products and convolutions. Low precision is computed in fp32 and rounded once.
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>

#include "host_kernels.h"

namespace sim {
namespace {

void matrix_product(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& parameters = op.schema().arguments();
  c10::IValue* arguments = &*(stack->end() - parameters.size());
  const c10::ScalarType dtype = arguments[0].toTensor().scalar_type();
  TORCH_CHECK_NOT_IMPLEMENTED(!c10::isIntegralType(dtype, /*includeBool=*/true), op.schema().name(),
                              " is not implemented for '", dtype, "' on sim, as on CUDA");

  const bool uniform = std::all_of(arguments, arguments + parameters.size(), [&](auto& value) {
    return !value.isTensor() || value.toTensor().scalar_type() == dtype;
  });
  if (!is_low_precision(dtype) || !uniform) {
    run_cpu_kernel(op, stack); // refuses mixed dtypes
    return;
  }

  at::Tensor destination;
  for (size_t i = 0; i < parameters.size(); ++i) {
    if (arguments[i].isTensor()) {
      if (parameters[i].alias_info() != nullptr) {
        destination = arguments[i].toTensor();
      }
      arguments[i] = widened(arguments[i].toTensor());
    }
  }
  run_cpu_kernel(op, stack);
  const at::Tensor product = stack->back().toTensor();
  if (destination.defined()) {
    stack->back() = destination.resize_(product.sizes()).copy_(product);
  } else {
    stack->back() = product.to(dtype);
  }
}

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                    bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  const c10::ScalarType dtype = input.scalar_type();
  check_dtype("weight", weight, dtype);
  check_dtype("bias", bias, dtype);
  return at::convolution(widened(input), widened(weight), widened(bias), stride, padding, dilation,
                         transposed, output_padding, groups)
      .to(dtype);
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> convolve_backward(
    const at::Tensor& grad, const at::Tensor& input, const at::Tensor& weight,
    at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
    at::IntArrayRef output_padding, int64_t groups, std::array<bool, 3> wanted) {
  const c10::ScalarType dtype = input.scalar_type();
  check_dtype("grad_output", grad, dtype);
  check_dtype("weight", weight, dtype);
  const int64_t channels = grad.size(1);
  const auto [grad_input, grad_weight, grad_bias] = at::convolution_backward(
      widened(grad), widened(input), widened(weight), at::IntArrayRef(channels), stride, padding,
      dilation, transposed, output_padding, groups, wanted);
  return {rounded(grad_input, dtype), rounded(grad_weight, dtype), rounded(grad_bias, dtype)};
}

} // namespace

void add_linear_kernels(HostKernels& kernels) {
  for (const char* family : {"addbmm", "addmm", "addmv", "baddbmm", "bmm", "dot", "mm"}) {
    kernels[family] = matrix_product;
  }
  kernels["aten::convolution_overrideable"] = boxed(convolve);
  kernels["aten::convolution_backward_overrideable"] = boxed(convolve_backward);
}

} // namespace sim
