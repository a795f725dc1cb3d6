"""Mixed precision. The library computes in the model's own dtype, and adds master weights."""

from __future__ import annotations

from typing import Any

from megatron_fsdp import MixedPrecisionPolicy
from torch import nn

from fsdp_conformance.harness import Precision

SHIMS = (
    "without mixed precision main_params_dtype is None, so that the shards are not kept twice",
    "with it the parameters are cast first, as the library expects; main_grads_dtype is the "
    "masters'",
)


def prepare(model: nn.Module, precision: Precision | None) -> Any:
    """Give the parameters the dtype to compute in, and return the library's policy."""
    precision = precision or Precision()
    if precision.param is None:
        return MixedPrecisionPolicy(main_params_dtype=None, grad_comm_dtype=precision.reduce)
    weights = [each for each in model.parameters() if each.is_floating_point()]
    # Only trainable parameters get masters, and a frozen base may have a narrower dtype.
    master = next((each for each in weights if each.requires_grad), weights[0]).dtype
    for weight in weights:
        weight.data = weight.data.to(precision.param)
    return MixedPrecisionPolicy(
        main_params_dtype=master,
        main_grads_dtype=master,
        grad_comm_dtype=precision.reduce or precision.param,
    )
