"""Faults that generated scenarios found, planted in libraries that are free of them."""

import torch
from planting import caught_by

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Sharded
from tinyfsdp.adapter import TinySharded
from tinyfsdp.unit import Unit

FSDP2, TINY = "torch-fsdp2", "tinyfsdp"


@caught_by("precision.frozen_weights", "", r"wrong state after 1 step: a\.weight", TINY)
def frozen_weights_have_no_masters(patch):
    """A frozen parameter is rounded to the dtype of compute as it is sharded."""

    @patch.after(Unit, "__init__")
    def _(unit, *args):
        for slot in unit.slots:
            if not slot.shard.requires_grad:
                slot.shard.copy_(slot.shard.to(slot.padded.dtype))


@caught_by("precision.single_rank", "", "exactly 2. the reference", TINY)
def a_lone_rank_adds_its_cast_gradient_again(patch):
    """With one rank, a gradient that is cast for its reduction counts twice."""

    @patch.before(Unit, "reduce")
    def _(unit, shards, grads):
        if unit.shared.group.size() == 1 and unit.shared.param_dtype:
            for grad in grads:
                if grad is not None:
                    grad.mul_(2)


@caught_by("state.load_shards_after_evaluation", "", "wrong output after 4 steps", FSDP2)
def a_gathered_root_outlasts_loading_shards(patch):
    """A root that a forward has left gathered keeps those values when shards are loaded."""

    @patch.around(Fsdp2Sharded, "load_shards")
    def _(original, sharded, *args, **kwargs):
        group = sharded.module._get_fsdp_state()._fsdp_param_group
        gathered = group.fsdp_params if group and group.is_unsharded else []
        old = [each.unsharded_param.detach().clone() for each in gathered]
        original(sharded, *args, **kwargs)
        for each, values in zip(gathered, old, strict=True):
            sharded.module.unshard()
            each.unsharded_param.data.copy_(values)


@caught_by("train.evaluation_before_recompute", "inner", "different number of tensors", TINY)
def evaluation_detaches_what_is_recomputed(patch):
    """After a forward without gradients, a checkpoint recomputes with weights that need none."""
    last = {"tracked": True}

    @patch.before(TinySharded, "forward")
    def _(*args, **kwargs):
        last["tracked"] = torch.is_grad_enabled()

    @patch.after(Unit, "hold")
    def _(unit):
        if not last["tracked"]:
            unit.show(unit.wholes())


@caught_by("train.thaw_after_start", "", "wrong (output|state) after 3 steps", TINY)
def the_optimizer_drops_what_is_frozen_at_the_start(patch):
    """Parameters that are frozen when the model is sharded are taken out of the optimizer."""

    @patch.after(TinySharded, "__init__")
    def _(sharded, recipe):
        for group in sharded.optimizer.param_groups:
            group["params"] = [each for each in group["params"] if each.requires_grad]


@caught_by("state.load_shards_after_freezing", "", "wrong output after 4 steps", FSDP2)
def loading_shards_passes_over_frozen_parameters(patch):
    """A parameter that is frozen keeps its values when shards are loaded."""

    @patch.around(Fsdp2Sharded, "load_shards")
    def _(original, sharded, *args, **kwargs):
        frozen = [each for each in sharded.module.parameters() if not each.requires_grad]
        old = [each.clone() for each in frozen]
        original(sharded, *args, **kwargs)
        for each, values in zip(frozen, old, strict=True):
            each.copy_(values)
