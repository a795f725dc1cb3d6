"""Faults that leave every number right, and move too much."""

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

GATHERED, REDUCED = "the model is gathered", "the model is reduced"


@caught_by("comm.full", "", GATHERED)
@caught_by("comm.options", "offload", GATHERED)
@caught_by("comm.grad_op", "", GATHERED)
@caught_by("comm.evaluation", "", GATHERED)
def units_are_gathered_twice(patch):
    """Each gather is repeated."""

    @patch.around(FlatParamHandle, "_all_gather_flat_param")
    def _(original, handle, whole):
        original(handle, whole)
        return original(handle, whole)


@caught_by("comm.no_shard", "", REDUCED)
@caught_by("comm.no_sync", "full", "bytes are reduced under no_sync")
@caught_by("comm.frozen", "", REDUCED)
@caught_by("comm.hybrid", "", REDUCED)
def a_copy_is_reduced_over_the_world(patch):
    """Each unit also all-reduces something of its shard's size, and drops the result."""

    @patch.after(_runtime_utils, "_post_backward_reshard")
    def _(state, handle, *args):
        dist.all_reduce(torch.zeros_like(handle.flat_param._local_shard))


@caught_by("comm.dtypes", "same", REDUCED)
def gradients_travel_in_fp32(patch):
    """The reduction ignores the low precision."""

    @patch.after(FlatParamHandle, "_init_param_reduce_dtypes")
    def _(handle, *args):
        handle._reduce_dtype = torch.float32


@caught_by("comm.same_order", "", "differ from rank 0's")
def one_rank_has_a_group_of_its_own(patch):
    """The last rank issues one more collective, in a group where nobody waits for it."""
    groups = []

    @patch.before(FSDP, "forward")
    def _(unit, x):
        groups[:] = groups or [dist.new_group([dist.get_world_size() - 1])]
        if on_last_rank():
            dist.all_reduce(x.new_zeros(1), group=groups[0])


@modelled_on("https://github.com/pytorch/pytorch/issues/105635")
@caught_by("comm.checkpointing", "around", GATHERED)
def recomputation_gathers_again(patch):
    """A forward that checkpointing repeats gathers a unit which backward has just gathered."""

    @patch.before(_runtime_utils, "_pre_forward")
    def _(state, handle, *args):
        if handle and handle._training_state.name == "BACKWARD_PRE":
            shard = handle.flat_param._local_shard
            dist.all_gather_into_tensor(shard.repeat(state.world_size), shard)
