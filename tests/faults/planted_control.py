"""Faults in the calls and settings by which users take part of the library's work in hand."""

from planted_call import in_fsdp2
from planting import caught_by
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FSDPModule, _unshard_param_utils
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import is_bw
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


@in_fsdp2("train.tunings", "plain", "exactly 2×.*under the tuning 'sum reductions")
def forced_sums_are_not_divided(patch):
    """The division that the average would have made is left out."""
    patch.rewrite(_fsdp_collectives._get_gradient_divide_factors, "None, factor", "None, None")


@in_fsdp2("hybrid.tunings", "flat", "under the tuning 'reshard_after_forward as a number")
def the_smaller_group_keeps_one_part_twice(patch):
    """After forward, every rank keeps the first part."""
    patch.rewrite(FSDPParam.to_sharded_post_forward, "sharded_numel * shard_rank", "0")


@in_fsdp2("state.tunings", "sharded", "wrong optimizer state after loading.*the tuning 'flat")
def a_flat_optimizer_state_loses_its_first_moment(patch):
    """Its key is the beginning of the second's."""

    @patch.around(helpers, "_unflatten_optim_state_dict")
    def _(original, optimizer, flat, *args):
        keys = {key: f"{key}_sq" if key.endswith("exp_avg") else key for key in flat}
        return original(
            optimizer,
            {key: flat[read].clone() if read != key else flat[key] for key, read in keys.items()},
            *args,
        )


@in_fsdp2("stream.tunings", "plain", "stream race.*set_post_optim_event")
def the_event_after_the_step_is_not_waited_for(patch):
    """The copy into the gather's buffer may run beside the step."""
    wait = "self._comm_ctx.all_gather_copy_in_stream.wait_event(event)"
    patch.rewrite(FSDPState._root_pre_forward, wait, "pass")
    patch.replace(FSDPModule, "_set_unshard_async_op", lambda *args: None)


@in_fsdp2("train.unshard", "at-once-plain", "is still gathered")
def resharding_by_hand_spares_the_root(patch):
    """It is taken to be needed for backward."""

    @patch.around(FSDPModule, "reshard")
    def _(original, unit):
        if not unit._get_fsdp_state()._is_root:
            original(unit)


@in_fsdp2("accumulate.keep_gathered", "sync-plain", "is still gathered after the last backward")
def kept_units_are_never_freed_again(patch):
    """The setting cannot be turned back."""

    @patch.around(FSDPModule, "set_reshard_after_backward")
    def _(original, unit, on):
        original(unit, False)


@in_fsdp2("accumulate.keep_gathered", "sync-plain", "should be kept has been freed")
def kept_units_are_still_freed_after_forward(patch):
    """Every number is right, and backward gathers them all again."""

    @patch.around(FSDPModule, "set_reshard_after_forward")
    def _(original, *args, **kwargs):
        pass


@in_fsdp2("train.recovery", "forward-plain", "wrong gradients after 1 step")
def recovery_turns_the_reduction_off(patch):
    """It means to drop the failed pass's gradients, and drops all later ones too."""

    @patch.after(FSDPParamGroup, "_reset_iter_state")
    def _(group):
        group.reduce_grads = False


@in_fsdp2("precision.by_unit", "wider", "must have torch.float32")
def the_roots_precision_holds_for_all_units(patch):
    """It is shared with the streams."""

    @patch.after(FSDPState, "_init_shared_state")
    def _(root):
        for state in root._state_ctx.all_states:
            for group in state._fsdp_param_groups:
                group.mp_policy = root._mp_policy


@in_fsdp2("precision.output_dtype", "recomputed", "CheckpointError|must return fp32")
def a_recomputed_unit_does_not_cast_its_results(patch):
    """All that follows a forward is left out during backward."""

    @patch.around(FSDPState, "_cast_output_dtype")
    def _(original, state, output):
        return output if is_bw() else original(state, output)


@in_fsdp2("precision.uncast_inputs", "", "an input has been rounded")
def inner_units_always_cast_their_inputs(patch):
    """Only the root heeds the setting."""
    setting = "self._mp_policy.cast_forward_inputs"
    patch.rewrite(FSDPState._cast_forward_inputs, setting, f"({setting} or not self._is_root)")


@caught_by("summon.grads", "edit-plain", "wrong gradients after 0 steps", "torch-orig-params")
def edited_gradients_are_not_written_back(patch):
    """Only the parameters are."""

    @patch.around(_unshard_param_utils, "_writeback_to_local_shard")
    def _(original, handle, with_grads):
        original(handle, False)
