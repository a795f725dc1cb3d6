"""Faults in `sync_module_states`."""

import torch.distributed as dist
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _init_utils

SYNC = "_sync_module_params_and_buffers"


@caught_by("sync.from_rank0", "device-id-nested-mixed", r"wrong parameters after wrapping.*1 of")
@caught_by("sync.from_meta", "policy-offload", r"wrong parameters after wrapping.*1 of")
def sync_misses_the_last_element(patch):
    """The last rank keeps its own last element of each unit."""

    @patch.around(_init_utils, SYNC)
    def _(original, module, parameters, group):
        last = parameters[-1].detach().view(-1)[-1]
        own = last.clone()
        original(module, parameters, group)
        if on_last_rank():
            last.copy_(own)


@caught_by("sync.from_rank0", "on-device-single-plain", r"wrong buffers after wrapping.*serial")
def sync_misses_integer_buffers(patch):
    """Only floating-point buffers are broadcast."""

    @patch.before(_init_utils, SYNC)
    def _(module, parameters, group):
        for buffer in module.buffers():
            if not buffer.is_floating_point():
                setattr(buffer, _init_utils.FSDP_SYNCED, True)


@caught_by("sync.from_meta", "nested-mixed", r"wrong buffers after wrapping.*shift")
def sync_misses_unsaved_buffers(patch):
    """Only what a state dict holds is broadcast."""

    @patch.before(_init_utils, SYNC)
    def _(module, parameters, group):
        for each in module.modules():
            for name in each._non_persistent_buffers_set:
                setattr(each._buffers[name], _init_utils.FSDP_SYNCED, True)


@caught_by("sync.frozen_parameters", "policy", r"wrong parameters after wrapping: inner\.core")
def sync_misses_frozen_parameters(patch):
    """Only trainable parameters are broadcast."""

    @patch.around(_init_utils, SYNC)
    def _(original, module, parameters, group):
        original(module, [each for each in parameters if each.requires_grad], group)


@caught_by("sync.within_group", "", "wrong buffers after wrapping")
def sync_uses_the_default_group(patch):
    """The unit's own process group is not used."""

    @patch.around(_init_utils, SYNC)
    def _(original, module, parameters, group):
        original(module, parameters, dist.group.WORLD)


@caught_by("sync.off_by_default", "nested", "elements that are not this rank's own")
def parameters_are_always_averaged(patch):
    """Ranks are made to agree without a broadcast."""

    @patch.before(_init_utils, "_init_param_handle_from_params")
    def _(state, parameters, module):
        for weight in parameters:
            dist.all_reduce(weight.detach().div_(state.world_size))


@caught_by("sync.off_by_default", "single", "wrapping issued .*broadcast")
def sync_is_always_on(patch):
    """The option's default is wrong."""

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, **arguments):
        original(unit, module, **arguments | {"sync_module_states": True})
