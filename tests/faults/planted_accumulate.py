"""Faults in accumulating gradients."""

import contextlib

import torch
from planting import caught_by, on_last_rank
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
    """What was accumulated without sync counts half."""

    @patch.around(FSDP, "no_sync")
    @contextlib.contextmanager
    def _(original, root):
        with original(root):
            yield
        for weight in root.parameters():
            weight.grad.mul_(0.5)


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
