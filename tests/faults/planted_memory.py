"""Faults that leave every number right, and waste memory."""

from dataclasses import replace

import torch
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from fsdp_conformance.adapters.torch_like import TorchLikeAdapter

ADDS = "each layer of .* adds"


@caught_by("memory.at_rest", "nested", "after sharding: " + ADDS)
@caught_by("memory.releases_original", "", "after sharding: " + ADDS)
@caught_by("memory.unmatched_policy", "", ADDS)
@caught_by("memory.offload", "", "after sharding: " + ADDS)
@caught_by("memory.low_precision_masters", "", "after sharding: " + ADDS)
def a_quarter_is_kept(patch):
    """The last rank keeps a piece of each whole flat parameter."""

    @patch.before(FlatParamHandle, "shard")
    def _(handle):
        if on_last_rank():
            piece = handle.flat_param.detach()[: handle.flat_param.numel() // 4]
            handle.kept = piece.to(handle.device, copy=True)


@caught_by("memory.peaks", "", "the peak of .*: " + ADDS)
@caught_by("memory.peaks_with_prefetch", "forward", "the peak of .*: " + ADDS)
@caught_by("memory.hybrid", "", "the peak of .*: " + ADDS)
@caught_by("memory.mixed_precision", "", "the peak of .*: " + ADDS)
def units_are_not_freed_after_forward(patch):
    """Full sharding behaves as if it did not reshard, and keeps a second copy of the shard."""
    patch.skip(_runtime_utils, "_post_forward_reshard")

    @patch.after(FlatParamHandle, "_use_low_precision_shard")
    def _(handle):
        handle.kept = handle.flat_param._local_shard.clone()


@caught_by("memory.frozen_layers", "first", "the peak of backward: " + ADDS)
def frozen_units_stay_until_the_end(patch):
    """A frozen unit is freed only when the whole backward is over."""
    patch.skip(_runtime_utils, "_register_post_backward_reshard_only_hook")


@caught_by("memory.start_up", "", "the peak of sharding: " + ADDS)
@caught_by("memory.start_up_from_meta", "", "the peak of sharding: " + ADDS)
def the_whole_model_is_moved_first(patch):
    """All layers get their memory before the first is sharded."""

    @patch.around(TorchLikeAdapter, "shard")
    def _(original, adapter, recipe):
        def build():
            return recipe.model().to_empty(device=recipe.device)

        return original(adapter, replace(recipe, model=build))


@caught_by("memory.grad_op", "fp32", "after forward: " + ADDS)
@caught_by("memory.no_shard", "", "the peak of forward: " + ADDS)
@caught_by("memory.accumulation", "", "between backward passes: " + ADDS)
@caught_by("memory.saving_grows", "", "layers on 2 ranks save")
def whole_gradients_are_kept(patch):
    """Each unit keeps the buffers that it reduced from."""

    @patch.before(_runtime_utils, "_post_backward_reshard")
    def _(state, handle, *args):
        handle.kept = handle.flat_param.grad.repeat(2)


@caught_by("memory.no_sync", "", "between backward passes: " + ADDS)
def no_sync_keeps_parameters_gathered(patch):
    """Under no_sync, units are not freed after backward."""

    @patch.around(_runtime_utils, "_should_free_in_backward")
    def _(original, state, handle):
        return state._sync_gradients and original(state, handle)


@caught_by("memory.checkpointing", "", ADDS)
@caught_by("memory.checkpointing_low_precision", "", ADDS)
def inputs_are_copied(patch):
    """Each unit keeps a full-precision copy of its input until its backward."""

    @patch.before(FSDP, "forward")
    def _(unit, x):
        unit.kept = x.detach().to(torch.float32, copy=True)


@caught_by("memory.steady", "", "these readings grew")
def one_element_leaks(patch):
    """The last rank keeps four bytes for each forward."""
    kept = []

    @patch.before(FSDP, "forward")
    def _(unit, x):
        kept.append(x.new_zeros(int(on_last_rank())))
