"""Faults in low-precision training, autocast and loss scaling."""

import torch
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler


@caught_by("precision.training", "bf16-same-full-resident-sgd", "wrong parameters in the forward")
def one_low_precision_element_is_off(patch):
    """The last rank's first low-precision element is rounded the wrong way."""

    @patch.after(FlatParamHandle, "_use_low_precision_shard")
    def _(handle):
        if on_last_rank():
            handle.flat_param._mp_shard[:1].view(torch.int16).add_(1)


@caught_by("precision.buffer_updates", "buffer-bf16", "calls")
def integer_buffers_are_rounded(patch):
    """Counters pass through the buffer dtype."""

    @patch.before(FSDP, "forward")
    def _(unit, *args):
        for buffer in unit.buffers():
            buffer.copy_(buffer.to(unit.mixed_precision.buffer_dtype))


@caught_by("precision.autocast", "bf16-full", "under autocast, the output")
def autocast_is_switched_off(patch):
    """Units compute outside the user's autocast region."""

    @patch.around(FSDP, "forward")
    def _(original, unit, *args):
        with torch.autocast(unit.compute_device.type, enabled=False):
            return original(unit, *args)


@caught_by("precision.loss_scaling", "fp32-full-resident", "wrong (output|state)")
def one_element_is_unscaled_twice(patch):
    """The last rank divides one element by the scale again."""

    @patch.after(ShardedGradScaler, "unscale_")
    def _(scaler, optimizer):
        if on_last_rank():
            optimizer.param_groups[0]["params"][0].grad[0] /= scaler.get_scale()


@caught_by("precision.overflow_on_one_rank", "first-fp32-full-resident", "wrong state")
def overflow_is_judged_per_rank(patch):
    """A rank whose own shards are finite takes the step."""
    patch.around(ShardedGradScaler, "unscale_")(
        lambda original, scaler, optimizer: torch.amp.GradScaler.unscale_(scaler, optimizer)
    )
