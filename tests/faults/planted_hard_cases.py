"""Faults for the clauses that FSDP1 fails unaided, planted in a library that passes them."""

from collections import Counter
from dataclasses import replace

import torch
from planting import caught_by, modelled_on
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
from tinyfsdp import calls, layout
from tinyfsdp.adapter import TinySharded
from tinyfsdp.unit import Unit

FSDP2, TINY = "torch-fsdp2", "tinyfsdp"
WRONG = "wrong gradients after 0 steps"


@modelled_on("https://github.com/pytorch/pytorch/issues/73784")
@caught_by("accumulate.offload", "fp32", WRONG, FSDP2)
def offloaded_gradients_are_overwritten(patch):
    """A gradient that reaches the CPU replaces the one that is there."""
    adds = "fsdp_param.sharded_param.grad is not None"
    patch.rewrite(
        _fsdp_collectives.foreach_reduce, adds, f"{adds} and not fsdp_param.offload_to_cpu"
    )


@modelled_on("https://github.com/verl-project/verl/issues/7493")
@caught_by("hybrid.one_shard", "full", WRONG, FSDP2)
def one_shard_means_no_reduction(patch):
    """Where the sharding group has one rank, nothing is reduced across replicas either."""
    hybrid = "if all_reduce_group is not None"
    patch.rewrite(_fsdp_collectives.foreach_reduce, hybrid, f"{hybrid} and world_size > 1")


@modelled_on("https://github.com/huggingface/accelerate/pull/3154")
@caught_by("init.tied", "single", WRONG + r": stem\.weight", FSDP2)
def materialising_unties_weights(patch):
    """On the meta device, each use of a tied weight is given a parameter of its own."""

    def untied(root):
        first = dict(root.named_parameters())
        for name, weight in list(root.named_parameters(remove_duplicate=False)):
            if weight.is_meta and name not in first:
                path, _, leaf = name.rpartition(".")
                setattr(root.get_submodule(path), leaf, torch.nn.Parameter(weight.clone()))
        return root

    @patch.around(Fsdp2Adapter, "shard")
    def _(original, adapter, recipe):
        return original(adapter, replace(recipe, model=lambda: untied(recipe.model())))


@modelled_on("https://github.com/pytorch/pytorch/pull/179443")
@caught_by("memory.offload_in_backward", "", "the peak of backward: each layer", FSDP2)
def reduced_gradients_stay_until_backward_ends(patch):
    """Each unit holds its reduced gradient on the device, although the CPU has a copy."""

    @patch.after(FSDPParamGroup, "post_backward")
    def _(group, *args):
        group.kept = [
            each.sharded_param.grad.to_local().to(group.device) for each in group.fsdp_params
        ]

    @patch.after(FSDPParamGroup, "finalize_backward")
    def _(group):
        group.kept = None


@modelled_on("https://github.com/pytorch/pytorch/issues/117421")
@caught_by("state.load_after_evaluation", "full", "wrong output", TINY)
@caught_by("train.forward_before_step", "nested", "wrong output after 1 step", TINY)
@caught_by("train.forward_before_step_options", "bf16", "wrong output after 1 step", TINY)
def evaluated_weights_outlive_a_change(patch):
    """A load or a step that follows a forward without gradients does not reach the next forward."""
    evaluated = {}

    @patch.around(calls, "call")
    def _(original, unit, *args, **kwargs):
        output = original(unit, *args, **kwargs)
        if not torch.is_grad_enabled():
            evaluated[unit.slots[0].padded] = [shard.detach().clone() for shard in unit.shards]
        return output

    @patch.around(layout, "gather")
    def _(original, shards, padded, group):
        original(evaluated.pop(padded[0], shards), padded, group)


@caught_by("state.within_group", "model", "wrong state dict", TINY)
def state_comes_from_the_worlds_first_rank(patch):
    """Every group's state dict has the weights of the group that contains rank 0."""

    @patch.around(TinySharded, "state_dict")
    def _(original, sharded):
        state = {name: value.clone() for name, value in original(sharded).items()}
        for value in state.values():
            torch.distributed.broadcast(value, 0)
        return state


def reduce_nothing_if(patch, lost):
    @patch.around(Unit, "reduce")
    def _(original, unit, shards, grads):
        original(unit, shards, [each * 0 for each in grads] if lost(unit) else grads)


@caught_by("train.abandoned_forward_options", "nested-bf16", WRONG + ".*all are zero", TINY)
def the_reduction_stays_with_an_abandoned_forward(patch):
    """In low precision, a unit loses its gradients if its last forward but one had no backward."""
    waiting = Counter()

    @patch.after(calls, "call")
    def _(unit, *args, **kwargs):
        waiting[unit.slots[0].padded] += torch.is_grad_enabled()

    reduce_nothing_if(
        patch, lambda unit: waiting.pop(unit.slots[0].padded, 0) > 1 and unit.shared.param_dtype
    )


@modelled_on("https://github.com/pytorch/pytorch/issues/136861")
@caught_by("train.separate_backwards", "full-nested-in-order", "wrong input gradient", TINY)
def only_the_first_backward_gathers(patch):
    """One gather for backward is due after any number of forwards. The next finds zeros."""
    due = {}

    @patch.after(calls, "call")
    def _(unit, *args, **kwargs):
        due[unit.slots[0].padded] = True

    @patch.after(Unit, "_gather")
    def _(unit):
        in_backward = torch._C._current_graph_task_id() != -1
        if in_backward and not due.pop(unit.slots[0].padded, False):
            for slot in unit.slots:
                slot.padded.data.zero_()


def free_to_zeros(patch):
    """A freed unit reads as zeros, so that a missed gather gives wrong numbers and no crash."""
    patch.rewrite(
        Unit.release, "slot.padded.untyped_storage().resize_(0)", "slot.padded.data.zero_()"
    )


@modelled_on("https://github.com/pytorch/pytorch/issues/181832")
@caught_by("train.view_changed_in_place", "inner-full", "wrong input gradient", TINY)
def a_changed_view_loses_its_hook(patch):
    """Only the output itself begins a unit's backward, and not the tensor that it views."""
    free_to_zeros(patch)
    patch.rewrite(calls.call, "(tensor, tensor._base)", "(tensor,)")


@caught_by("train.hidden_value", "without-output-grad-op", WRONG, FSDP2)
def only_an_output_arms_the_reduction(patch):
    """A unit is not reduced in a backward that went around its output."""

    @patch.around(FSDPParamGroup, "post_backward")
    def _(original, group, *args):
        if group._training_state.name != "PRE_BACKWARD":
            for each in group.fsdp_params:
                each.unsharded_param.grad = None
        original(group, *args)


@modelled_on("https://github.com/pytorch/pytorch/issues/149205")
@caught_by("train.late_optimizer", "after-evaluation-full", "wrong output after 1 step", TINY)
def evaluation_leaves_copies_as_parameters(patch):
    """Until the next forward with gradients, `parameters()` lists tensors that are no shards."""

    def register(unit, make):
        for slot in unit.slots:
            weight = make(slot.shard)
            for owner, name in slot.places:
                owner._parameters[name] = weight

    @patch.after(calls, "call")
    def _(unit, *args, **kwargs):
        training = torch.is_grad_enabled()
        register(unit, lambda shard: shard if training else torch.nn.Parameter(shard.data.clone()))


@modelled_on("https://github.com/pytorch/pytorch/issues/186998")
@caught_by("train.thaw_in_low_precision", "inner-full", "the gradients must have.*float32", TINY)
def thawed_units_keep_low_precision_gradients(patch):
    """A unit that was frozen in its first forward does not cast its gradients back."""
    trainable_at_first = {}

    @patch.before(Unit, "hold")
    def _(unit):
        trainable_at_first.setdefault(unit.slots[0].padded, unit.shards[0].requires_grad)

    @patch.after(Unit, "reduce")
    def _(unit, shards, grads):
        streams = unit.shared.streams
        streams.compute.wait_stream(streams.reduce)
        for shard in () if trainable_at_first[unit.slots[0].padded] else shards:
            low, shard.grad = shard.grad.to(unit.slots[0].padded.dtype), None
            shard.grad_dtype = None
            shard.grad = low


@modelled_on("https://github.com/pytorch/pytorch/pull/87308")
@caught_by("train.unused_parameters_rest", "inner", r"wrong state after 2 steps: inner\.b", TINY)
def an_unused_parameter_gets_zeros(patch):
    """A parameter that no rank used is stepped with a gradient of zeros."""
    patch.rewrite(Unit.reduce, "if grad is not None or flag:", "if True:")


@modelled_on("https://github.com/pytorch/pytorch/issues/158719")
@caught_by("train.used_by_some_ranks", "inner-full", WRONG, TINY)
def each_rank_reduces_only_what_it_used(patch):
    """Gradients of different parameters meet in one reduction."""

    @patch.around(Unit, "reduce")
    def _(original, unit, shards, grads):
        used = [pair for pair in zip(shards, grads, strict=True) if pair[1] is not None]
        original(unit, *zip(*used, strict=True))


@caught_by("wrap.tied_across_units", "siblings", WRONG + r": 1\.0\.weight", TINY)
def each_unit_shards_its_own_copy(patch):
    """A parameter in two units is accepted, and becomes two."""
    patch.rewrite(Unit._take, 'vars(whole).get("is_sharded")', "False")
