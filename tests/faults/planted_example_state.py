"""Faults in the example's summons, state dicts and clipping."""

from functools import partial

import torch
from planting import caught_by, modelled_on, on_last_rank

from tinyfsdp import ShardedModel, layout

caught = partial(caught_by, impl="tinyfsdp")
CLIP = ShardedModel.clip_grad_norm


@modelled_on("https://github.com/meta-pytorch/torchrec/pull/3199")
@caught("clip.norm_and_result", "inf-full", "wrong gradient norm.*got 1 ")
def infinity_norm_is_always_one(patch):
    """The root that other norms need is taken of the maximum too."""
    patch.rewrite(CLIP, "            norm.pow_(1 /", "        norm.pow_(1 /")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/8313")
@caught("clip.norm_and_result", "l1-full", "wrong gradient norm")
def norms_are_squared_whatever_their_order(patch):
    """The ranks' norms are combined as if they were Euclidean."""
    patch.rewrite(CLIP, "norm.pow_(norm_type)", "norm.pow_(2)")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/8614")
@caught("clip.not_a_number", "l2", "the norm is -1")
def norm_that_is_not_a_number_becomes_minus_one(patch):
    """The caller sees a finite norm, and the gradients change their sign."""
    patch.rewrite(CLIP, "max_norm, norm)", "max_norm, norm.nan_to_num_(-1, math.inf))")


@caught("clip.within_group", "l2", "wrong gradient norm")
def norm_is_summed_over_the_world(patch):
    """Models in separate groups are clipped by the norm of all of them together."""
    patch.rewrite(CLIP, "SUM, self._shared.group", "SUM")


@caught("clip.tied_parameters", "", "wrong gradient norm")
def tied_weight_counts_twice_in_the_norm(patch):
    """The norm has a gradient once for each of its parameter's names."""
    patch.rewrite(
        CLIP,
        "each in self.module.parameters()",
        "_, each in self.module.named_parameters('', True, False)",
    )


@modelled_on("https://github.com/facebookresearch/fairscale/issues/445")
@caught("state.state_dict", "full-fp16-resident", "wrong state after 2 steps")
def state_dict_has_the_rounded_weights(patch):
    """Under mixed precision the state is gathered as for a forward, and then widened again."""
    patch.rewrite(
        ShardedModel.state_dict,
        "unit.join(unit.shards)",
        "unit.join([s.to(self._shared.param_dtype or s.dtype).to(s.dtype) for s in unit.shards])",
    )


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/1101")
@caught("state.full", "buffers", "calls is missing")
def state_dict_lacks_integer_buffers(patch):
    """Only floating-point tensors are saved."""
    patch.rewrite(
        ShardedModel.state_dict,
        "return state |",
        "return {n: v for n, v in state.items() if v.is_floating_point()} |",
    )


@modelled_on("https://github.com/huggingface/transformers/pull/45402")
@caught("state.load", "fresh-full-fp32-resident", "rank 1: .*wrong output after 0")
def loading_passes_over_the_buffers_of_one_rank(patch):
    """The last rank loads its shards, and keeps the buffers that it had."""

    @patch.around(ShardedModel, "load_state_dict")
    def _(original, model, state):
        own = {name: each for name, each in model.module.named_buffers() if name in state}
        original(model, {**state, **own} if on_last_rank() else state)


@caught("state.load_mismatch", "transposed", "got no error")
def loading_compares_sizes_and_not_shapes(patch):
    """A transposed weight is taken."""
    patch.rewrite(
        ShardedModel.load_state_dict, ".shape != slot.shape", ".numel() != slot.shape.numel()"
    )


@modelled_on("https://github.com/OpenRLHF/OpenRLHF/pull/1357")
@caught("summon.writeback_frozen", "", "wrong state after 1 step: inner.core")
def edits_of_frozen_weights_are_not_written_back(patch):
    """What a summon changes in a model that is not trained, such as an average, is lost."""
    patch.rewrite(ShardedModel.summon, "if writeback:", "if writeback and shard.requires_grad:")


@caught(
    "summon.writeback", "inner-plain-fresh", "wrong output after 0 steps|forward after a summon"
)
def writeback_misses_the_last_element_of_inner_units(patch):
    """In a unit inside the summoned one, the last element of rank 0's shards keeps its value."""
    patch.rewrite(
        ShardedModel.summon,
        "shard.detach().copy_(unit.cut(whole))",
        "end = -1 if unit is not self.units[path] and not dist.get_rank() else None; "
        "shard.detach()[:end].copy_(unit.cut(whole)[:end])",
    )


@modelled_on("https://github.com/pytorch/pytorch/issues/83068")
@caught("summon.low_parameters_only", "", "summoned parameters.*float16")
def summon_shows_the_dtype_of_compute(patch):
    """Under mixed precision a summon gathers the parameters as a forward would."""
    patch.rewrite(
        ShardedModel.summon,
        "self.units[p].shards)",
        "[s.to(self._shared.param_dtype or s.dtype) for s in self.units[p].shards])",
    )


@caught("summon.scope", "inner-shallow", "'inner.core.weight'. have become whole")
def summon_of_an_inner_unit_always_recurses(patch):
    """Only a summon of the root leaves the units inside it sharded when asked to."""
    patch.rewrite(ShardedModel.summon, "(recurse and", "((recurse or path) and")


@caught("summon.similar_names", "", "'10.weight'. have become whole")
def summon_takes_siblings_whose_name_starts_alike(patch):
    """A summon of the unit `1` makes the unit `10` whole as well."""
    patch.rewrite(ShardedModel.summon, 'f"{path}." if path else ""', "path")


@modelled_on("https://github.com/pytorch/pytorch/pull/106858")
@caught("summon.writeback_between_evaluations", "mixed", "wrong output")
def evaluation_after_a_writeback_uses_the_old_weights(patch):
    """Under mixed precision, forwards without gradients share the shards that the first of them
    cast, until a forward with gradients comes."""
    cast = {}

    @patch.around(layout, "gather")
    def _(original, shards, padded, group):
        if padded[0].dtype != shards[0].dtype:
            if torch.is_grad_enabled() or torch._C._current_graph_task_id() >= 0:
                cast.clear()
            else:
                shards = [cast.setdefault(each, each.to(padded[0].dtype)) for each in shards]
        original(shards, padded, group)
