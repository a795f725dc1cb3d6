// `torch.autocast("sim")`, for the operators that torch's own header lists for CUDA.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

#include "device.h"

namespace sim {
namespace {

enum class Cast { kLowPrecision, kFloat, kFloatResult, kWidest };

bool is_castable(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         at::autocast::is_eligible(value.toTensor(), kSim);
}

void cast_arguments(c10::IValue* begin, c10::IValue* end, c10::ScalarType dtype) {
  for (c10::IValue* value = begin; value != end; ++value) {
    if (is_castable(*value)) {
      *value = at::autocast::cached_cast(dtype, value->toTensor(), kSim);
    } else if (value->isTensorList()) {
      std::vector<at::Tensor> tensors = value->toTensorVector();
      for (at::Tensor& tensor : tensors) {
        tensor = at::autocast::cached_cast(dtype, tensor, kSim);
      }
      *value = std::move(tensors);
    }
  }
}

template <Cast cast>
void autocast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  c10::IValue* end = stack->data() + stack->size();
  c10::IValue* begin = end - op.schema().arguments().size();
  c10::ScalarType dtype = at::autocast::get_autocast_dtype(kSim);

  if constexpr (cast == Cast::kFloatResult) {
    c10::IValue& result_dtype = begin[op.schema().argumentIndexWithName("dtype").value()];
    if (is_castable(*begin) && result_dtype.isNone()) {
      result_dtype = c10::kFloat;
    }
  } else {
    if constexpr (cast == Cast::kFloat) {
      dtype = c10::kFloat;
    } else if constexpr (cast == Cast::kWidest) {
      for (const c10::IValue* value = begin; value != end; ++value) {
        if (is_castable(*value)) {
          dtype = at::autocast::prioritize(dtype, value->toTensor(), kSim);
        }
      }
    }
    cast_arguments(begin, end, dtype);
  }
  op.callBoxed(stack);
}

void refuse_autocast(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(false, op.schema().name(),
              " is unsafe to autocast; use binary_cross_entropy_with_logits");
}

template <Cast cast>
void register_casts(torch::Library& library, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&autocast<cast>>());
  }
}

} // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
#define SIM_NAME(name, ...) #name __VA_OPT__("." #__VA_ARGS__),
  register_casts<Cast::kLowPrecision>(library, {AT_FORALL_LOWER_PRECISION_FP(SIM_NAME)});
  register_casts<Cast::kFloat>(library, {AT_FORALL_FP32(SIM_NAME)});
  register_casts<Cast::kFloatResult>(library, {AT_FORALL_FP32_SET_OPT_DTYPE(SIM_NAME)});
  register_casts<Cast::kWidest>(library, {AT_FORALL_PROMOTE(SIM_NAME)});
#undef SIM_NAME
  // These overloads have no dtype argument to set; casting the input gives the same result.
  register_casts<Cast::kFloat>(library, {"norm.Scalar", "norm.ScalarOpt_dim"});
  library.impl("binary_cross_entropy",
               torch::CppFunction::makeFromBoxedFunction<&refuse_autocast>());
}

} // namespace sim
