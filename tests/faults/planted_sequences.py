"""Faults that take an unusual order of steps, in a library that otherwise copes with that order."""

import torch
from planting import caught_by, modelled_on
from torch.distributed.fsdp import _runtime_utils as runtime
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Sharded
from fsdp_conformance.adapters.torch_like import TorchLikeSharded
from tinyfsdp import calls
from tinyfsdp.model import ShardedModel
from tinyfsdp.trees import map_tensors
from tinyfsdp.unit import Unit

FSDP2, TINY = "torch-fsdp2", "tinyfsdp"


def groups_of(sharded):
    states = [unit._get_fsdp_state() for unit in sharded.units.values()]
    return [state._fsdp_param_group for state in states if state._fsdp_param_group]


@caught_by("summon.inner_first_frees", "", "the unit is still gathered", TINY)
def a_unit_summoned_first_stays_gathered(patch):
    """A unit that is summoned before any forward takes itself for a root, and is never freed."""
    patch.after(Unit, "_gather")(lambda unit: setattr(unit, "ran", True))

    @patch.before(ShardedModel, "summon")
    def _(model, path, *args):
        if path and not hasattr(model.units[""], "ran"):
            model.units[path]._gather()
            model.units[path]._holds += 1


@caught_by("train.input_changed_in_place", "trainable", "wrong (input )?gradient", TINY)
def an_input_changed_in_place_is_not_tracked(patch):
    """A unit's change to its input is taken for the identity in backward."""

    @patch.around(calls, "call")
    def _(original, unit, forward, *args, **kwargs):
        def watched(*args, **kwargs):
            def copy(given):
                mine, arrived = given.clone(), []
                version = mine._version
                if mine.requires_grad:
                    mine.register_hook(lambda grad: arrived.pop() if arrived else None)
                    copies.append((mine, version, arrived))
                return mine

            copies = []
            output = forward(*map_tensors(args, copy), **kwargs)
            for mine, version, arrived in copies:
                if mine._version != version:
                    mine.register_hook(arrived.append)
            return output

        return original(unit, watched, *args, **kwargs)


@caught_by("train.failed_forward", "inner", "wrong output after 2 steps", TINY)
def a_failed_forward_never_frees(patch):
    """A unit whose forward raises stays gathered, and so misses all later updates."""
    patch.rewrite(calls.call, "    finally:", "    except KeyError:\n        raise\n    else:")


@caught_by("train.input_gradient_first", "nested", "exactly 2× the reference", TINY)
def asking_for_the_input_gradient_counts_as_a_backward(patch):
    """A second walk over a retained graph adds the gradients that the first one would have had."""
    counted = "self.unit.hold(); self.walks = getattr(self, 'walks', 0) + 1"
    patch.rewrite(calls._Backward.begin, "self.unit.hold()", counted)
    patch.rewrite(calls._Entry.backward, "[grads[i] for", "[grads[i] * backward.walks for")


@modelled_on("https://github.com/pytorch/pytorch/pull/89781")
@caught_by("train.reentrant_part", "fp32-root", "wrong gradients after 0 steps", FSDP2)
def the_outer_backward_drops_what_the_inner_one_gave(patch):
    """Gradients that a reentrant checkpoint's own backward computed are lost."""
    task = torch._C._current_graph_task_id

    @patch.after(FSDPParamGroup, "pre_backward")
    def _(group, *args):
        outer = task()
        for weight in (each.unsharded_param for each in group.fsdp_params):
            weight.register_hook(lambda grad: grad if task() <= outer else grad * 0)


@modelled_on("https://github.com/facebookresearch/fairscale/issues/777")
@caught_by("train.reentrant_twice", "fp32", "wrong gradients after 0 steps: a.weight")
def the_second_recomputed_call_replaces_the_gradient(patch):
    """A unit that is reduced twice in one backward keeps only the second result."""

    @patch.before(runtime, "_post_backward_hook")
    def _(state, handle, *args):
        flat = handle.flat_param
        if flat._post_backward_called and hasattr(flat, "_saved_grad_shard"):
            del flat._saved_grad_shard


@caught_by("train.unused_units_offload", "", "wrong gradients after 1 step: a.weight", FSDP2)
def an_idle_offloaded_unit_repeats_its_gradient(patch):
    """Under offload, a parameter without a new gradient is handed its last one."""

    @patch.after(FSDPParamGroup, "finalize_backward")
    def _(group):
        for each in group.fsdp_params:
            if each.offload_to_cpu:
                if each.sharded_param.grad is None:
                    each.sharded_param.grad = getattr(each, "last", None)
                each.last = each.sharded_param.grad


@caught_by("train.freeze_after_evaluation", "full", "wrong gradients after 2 steps: a.weight", TINY)
def training_restores_what_was_trainable_at_evaluation(patch):
    """An evaluation notes which parameters are trainable, and the next forward goes by the note."""

    @patch.before(calls, "call")
    def _(unit, *args, **kwargs):
        for shard, trainable in vars(unit).pop("noted", []):
            shard.requires_grad_(trainable)
        if not torch.is_grad_enabled():
            unit.noted = [(shard, shard.requires_grad) for shard in unit.shards]


@caught_by("train.idle_without_sharding", "called", "wrong state after 0 steps")
def an_idle_unit_without_sharding_is_wiped(patch):
    """The end of backward frees a unit that got no gradient, although it holds the only copy."""

    @patch.after(runtime, "_catch_all_reshard")
    def _(state):
        handle = state._handle
        if handle and not handle.uses_sharded_strategy and handle.flat_param.grad is None:
            handle.flat_param.data.zero_()


@caught_by("accumulate.one_element", "", "wrong gradients after 0 steps: a.weight", TINY)
def a_held_gradient_of_one_element_is_replaced(patch):
    """A gradient as large as its parameter is taken for an unreduced leftover, and is dropped."""

    @patch.before(Unit, "reduce")
    def _(unit, shards, grads):
        if sum(slot.shape.numel() for slot in unit.slots) == 1:
            shards[0].grad = None


@caught_by("accumulate.unit_left_out", "", "wrong gradients after 0 steps: a.weight", FSDP2)
def a_unit_left_out_of_the_last_pass_is_not_reduced(patch):
    """The end of backward reduces no unit that took no part in it."""

    @patch.around(FSDPParamGroup, "post_backward")
    def _(original, group, *args):
        if group._post_forward_indices or group._training_state.name != "IDLE":
            original(group, *args)


@caught_by("clip.after_evaluation", "", "wrong gradient norm after 0 steps", TINY)
def clipping_passes_over_what_was_last_evaluated(patch):
    """Clipping takes only the inner units whose last forward tracked gradients."""

    @patch.before(calls, "call")
    def _(unit, *args, **kwargs):
        unit.on = torch.is_grad_enabled()

    chosen = "[s for p, u in self.units.items() if u.on or not p for s in u.shards]"
    patch.rewrite(ShardedModel.clip_grad_norm, "in self.module.parameters() if", f"in {chosen} if")


@caught_by("state.saving_before_backward", "", "wrong gradients after 2 steps", FSDP2)
def saving_shards_forgets_the_pending_backward(patch):
    """A checkpoint resets the units, so that a forward that awaits its backward is not reduced."""

    @patch.after(Fsdp2Sharded, "save_shards")
    def _(sharded, *args, **kwargs):
        for group in groups_of(sharded):
            group.forgotten = bool(group._post_forward_indices)

    @patch.before(FSDPParamGroup, "post_backward")
    def _(group, *args):
        if vars(group).pop("forgotten", False):
            for each in group.fsdp_params:
                each.unsharded_param.grad = None


@caught_by("state.reading_before_recompute", "fp32", "wrong (input )?gradient", TINY)
def reading_the_state_rounds_the_next_recompute(patch):
    """The state dict leaves a coarser copy behind, which a recomputed forward then gathers."""

    @patch.after(ShardedModel, "state_dict")
    def _(model):
        for unit in model.units.values():
            unit.read = True

    @patch.before(calls, "call")
    def _(unit, *args, **kwargs):
        recomputing = torch._C._current_graph_task_id() >= 0
        if vars(unit).pop("read", False) and recomputing:
            for slot in unit.slots:
                slot.padded.data.copy_(slot.padded.bfloat16())


@caught_by("state.resume_stateless", "", "wrong (output|state) after")
def an_optimizer_without_tensors_loses_its_rate(patch):
    """A state without tensors is taken for an empty one, and the groups go back to a default."""

    @patch.after(TorchLikeSharded, "load_optimizer_state")
    def _(sharded, state):
        if not any(state["state"].values()):
            for group in sharded.optimizer.param_groups:
                group["lr"] = 1e-3


@caught_by("state.resume_unused", "unit-whole", "wrong (output|state) after")
def a_state_with_a_gap_is_not_loaded(patch):
    """If the saved optimizer had no state for some parameter, that of the others is dropped too."""

    @patch.after(TorchLikeSharded, "load_optimizer_state")
    def _(sharded, state):
        saved = [name for name, values in state["state"].items() if values]
        if len(saved) < sum(len(group["params"]) for group in state["param_groups"]):
            sharded.optimizer.state.clear()


@caught_by("state.after_idle_prefetch", "bf16", "wrong state after 0 steps: a.weight", FSDP2)
def an_unused_prefetch_is_written_back(patch):
    """A unit that was prefetched and never called takes its shard from the low-precision copy."""

    @patch.before(FSDPState, "_post_forward")
    def _(state, *args):
        for other in state._state_ctx.all_states if state._is_root else []:
            group = other._fsdp_param_group
            if group and group._all_gather_result is not None:
                for each in group.fsdp_params:
                    shard = each._sharded_param_data
                    shard.copy_(shard.to(each.param_dtype or shard.dtype))


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/7186")
@caught_by("hybrid.changing_parameters", "fewer", "wrong gradients after 0 steps", FSDP2)
def the_part_that_awaits_the_replicas_is_dropped(patch):
    """Unused parameters are reduced as zeros, but a pass with one drops what was put off."""

    @patch.before(FSDPParamGroup, "post_backward")
    def _(group, *args):
        group.reduce_scatter_unused_params = group._training_state.name != "POST_BACKWARD"
        unused = any(each.unsharded_param.grad is None for each in group.fsdp_params)
        if group.all_reduce_grads and unused:
            group._partial_reduce_output = None
