"""Faults in accumulating gradients."""

import contextlib

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

WRONG = "wrong gradients"


def held(handle):
    return getattr(handle.flat_param, "_saved_grad_shard", None)


@caught_by("accumulate.sums", "adam-nested", WRONG + ".*1 of")
@caught_by("accumulate.options", "grad-op-fp32", WRONG + ".*1 of")
@caught_by("accumulate.mixed", "full-fp32", WRONG + ".*1 of")
@caught_by("accumulate.evaluation_between", "synced", WRONG + ".*1 of")
@caught_by("clip.accumulated", "synced", "wrong gradient")
@caught_by("hybrid.accumulation", "synced", WRONG + ".*1 of")
def one_held_element_is_lost(patch):
    """The last rank overwrites one element of each shard's gradient instead of adding to it."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        if on_last_rank() and held(handle) is not None:
            held(handle)[0] = 0


@caught_by("accumulate.master_precision", "full", "expected 2050, got 2048")
def the_sum_is_rounded(patch):
    """Held gradients pass through the low precision."""

    @patch.after(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        held(handle).copy_(held(handle).bfloat16())


@caught_by("accumulate.no_sync", "full-bf16", WRONG)
@caught_by("accumulate.no_sync_offload", "grad-op-fp32", WRONG)
def local_gradients_are_averaged(patch):
    """What was accumulated without sync is divided by the number of ranks twice."""

    @patch.around(FSDP, "no_sync")
    @contextlib.contextmanager
    def _(original, root):
        with original(root):
            yield
        for weight in root.parameters():
            weight.grad.div_(root.world_size)


@caught_by("accumulate.changing_parameters", "synced-fp32-fewer", WRONG + r".*b\.w")
def an_unused_parameter_loses_its_gradient(patch):
    """Where the new gradient is zero, the held one is cleared."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        if held(handle) is not None:
            held(handle).copy_(torch.where(grad == 0, 0, held(handle)))


@caught_by("accumulate.evaluation_between", "no-sync", WRONG)
def evaluation_clears_gradients(patch):
    """A forward without gradients drops those that are held."""

    @patch.before(FlatParamHandle, "pre_unshard")
    def _(handle):
        evaluating = not torch.is_grad_enabled() and handle._training_state.name == "FORWARD"
        if evaluating and handle.flat_param.grad is not None:
            handle.flat_param.grad.zero_()


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/3023")
@caught_by("accumulate.sums", "sgd-nested", WRONG)
def the_held_sum_is_divided_again(patch):
    """Each reduction divides what earlier ones left by the number of ranks once more."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        if held(handle) is not None:
            held(handle).div_(state.world_size)


@modelled_on("https://github.com/NVIDIA/Megatron-LM/issues/6660")
@caught_by("wrap.experts", "sgd", WRONG)
def a_group_of_one_doubles_its_sum(patch):
    """In a unit that one rank of several has to itself, each backward doubles the held gradient."""

    @patch.before(FlatParamHandle, "prepare_gradient_for_backward")
    def _(handle):
        if handle.world_size == 1 < dist.get_world_size() and handle.flat_param.grad is not None:
            handle.flat_param.grad.mul_(2)
