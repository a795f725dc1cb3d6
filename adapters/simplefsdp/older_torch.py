"""torchtitan is released for torch's nightly builds. This gives it what torch 2.13 lacks.

With torch 2.16 nothing is changed.
"""

from importlib import import_module

from torch._higher_order_ops.effects import has_effects
from torch.autograd.function import FunctionCtx
from torch.utils import checkpoint

_STAND_INS = {
    (checkpoint, "_is_cacheable_effect"): has_effects,
    # The library itself leaves this call out under Dynamo.
    (FunctionCtx, "set_output_grad_dtype"): lambda ctx, dtype: None,
}
_MISSING = [(owner, name) for owner, name in _STAND_INS if not hasattr(owner, name)]
for _place in _MISSING:
    setattr(*_place, _STAND_INS[_place])

SHIMS = [f"this torch lacks {name}, for which the library gets a stand-in" for _, name in _MISSING]
tag_sac_policy = import_module("torchtitan.experiments.graph_trainer.memory_policy").tag_sac_policy
"""The pass that marks what backward computes again, the gathers among it. Its import needs them."""
