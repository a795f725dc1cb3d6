"""Missing waits. On the simulator every number stays right, so only the checker sees them."""

import sys

import torch
from planting import caught_by, modelled_on
from torch.distributed.fsdp import _runtime_utils

RACE = "stream race.*does not wait for"
REUSE = "stream race.*memory was freed"


def drop_waits(patch, caller, method="wait_stream"):
    """In one function of FSDP, this method of the current stream does nothing."""

    def wait(stream, *args):
        if sys._getframe(1).f_code.co_name != caller:
            getattr(torch.Stream, method)(stream, *args)

    careless = type("Stream", (torch.Stream,), {method: wait})
    current = torch.sim.current_stream

    def current_stream(*args):
        names = ("stream_id", "device_index", "device_type")
        return careless(**{name: getattr(current(*args), name) for name in names})

    patch.replace(torch.sim, "current_stream", current_stream)


@caught_by("stream.training", "plain", RACE + ".*gather")
@caught_by("stream.evaluation", "", RACE + ".*gather")
@caught_by("stream.options", "grad-op", RACE + ".*gather")
def forward_does_not_wait_for_its_gather(patch):
    """Compute starts while the parameters are still arriving."""
    drop_waits(patch, "_pre_forward_unshard")


@caught_by("stream.accumulation", "", RACE)
@caught_by("stream.clip", "", RACE)
@caught_by("stream.hybrid", "fp32", RACE)
def the_step_does_not_wait_for_the_reduction(patch):
    """Gradients are read while they are still being reduced."""
    drop_waits(patch, "_post_backward_final_callback")


@caught_by("stream.state_dict", "fp32", RACE)
@caught_by("stream.checkpoint", "", "stream race")
@caught_by("stream.summon", "writeback-resident", RACE)
def the_gather_does_not_wait_for_new_weights(patch):
    """The next forward gathers shards that are still being written."""
    patch.skip(_runtime_utils, "_wait_for_computation_stream")


@caught_by("stream.offload", "fp32", "stream race.*on the host")
def the_optimizer_does_not_wait_for_the_copy(patch):
    """The host reads gradients that are still on their way."""
    drop_waits(patch, "_post_backward_final_callback", method="synchronize")


@caught_by("stream.no_sync", "fp32", REUSE)
@caught_by("stream.training", "plain", REUSE)
def streams_are_not_recorded(patch):
    """Memory is handed out again while another stream still uses it."""
    patch.skip(_runtime_utils, "_no_dispatch_record_stream")


@caught_by("stream.prefetch_overlaps", "backward", "0 gathers can overlap")
def compute_waits_for_the_prefetch(patch):
    """The next unit is gathered early, and the current one then waits for that too."""

    @patch.after(_runtime_utils, "_prefetch_handle")
    def _(state, *args):
        torch.sim.current_stream().wait_stream(state._unshard_stream)


@modelled_on("https://github.com/pytorch/pytorch/pull/73314")
@caught_by("stream.summon", "writeback-resident", RACE + ".*gather")
def summon_does_not_wait_for_its_gather(patch):
    """A summon gathers on the side stream, and hands the parameters out at once."""

    @patch.around(_runtime_utils, "_unshard")
    def _(original, state, handle, stream, copy_stream):
        if handle._training_state.name == "SUMMON_FULL_PARAMS":
            state._unshard_stream.wait_stream(stream)
            stream = copy_stream = state._unshard_stream
        original(state, handle, stream, copy_stream)


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/7898")
@caught_by("stream.training", "plain", RACE)
def the_reduction_does_not_wait_for_backward(patch):
    """Gradients are reduced while they are still being computed."""
    patch.rewrite(
        _runtime_utils._post_backward_hook, "state._post_backward_stream.wait_stream", "id"
    )
