"""Faults in initialising a model from the meta device."""

import torch
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _init_utils

MATERIALISE = "_materialize_meta_module"


def new_weights(module):
    """The weights that were just given memory: those of inner units are flat already."""
    return [each for name, each in module.named_parameters() if name.endswith("weight")]


@caught_by("init.constants", "nested-fp32-resident", r"wrong initial buffers.*shift")
def unsaved_buffers_are_zeroed(patch):
    """On the last rank, what no state dict holds is left at zero."""

    @patch.after(_init_utils, MATERIALISE)
    def _(module, *args):
        for each in module.modules() if on_last_rank() else ():
            for name in each._non_persistent_buffers_set:
                each._buffers[name].zero_()


@caught_by("init.by_position", "ramp", r"wrong initial state.*weight")
@caught_by("init.shards_differ", "resident", "random values are copies of others")
@caught_by("init.small_shards_differ", "", "random values are copies of others")
def shards_are_initialised_alike(patch):
    """The second half of each parameter repeats the first."""

    @patch.after(_init_utils, MATERIALISE)
    def _(module, *args):
        for name, parameter in module.named_parameters():
            if "_flat_param" not in name:
                flat, half = parameter.detach().view(-1), parameter.numel() // 2
                flat[-half:] = flat[:half].clone()


@caught_by("init.random", "normal", "weight has spread")
def weights_are_too_narrow(patch):
    """Weights are drawn with nine tenths of their spread."""

    @patch.after(_init_utils, MATERIALISE)
    def _(module, *args):
        for weight in new_weights(module):
            weight.detach().mul_(0.9)


@caught_by("init.deferred", "nested", "wrong initial state")
def the_initialiser_is_dropped(patch):
    """`reset_parameters` runs although there is an initialiser."""

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, **arguments):
        original(unit, module, **arguments | {"param_init_fn": None})


@caught_by("init.replicas_agree", "buffers", "differs from rank 0's.*gain")
def ranks_draw_their_own_numbers(patch):
    """The last rank's generator runs ahead."""

    @patch.before(_init_utils, MATERIALISE)
    def _(module, device, *args):
        if on_last_rank():
            torch.rand(1, device=device)
