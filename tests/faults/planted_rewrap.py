"""Faults in wrapping a trained module again."""

from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


def trained_units(root):
    return [unit for unit in FSDP.fsdp_modules(root) if unit._is_root is False]


@caught_by("rewrap.same_output", "nested-mixed", "the state under the new root|the output under")
def rewrap_rounds_a_shard(patch):
    """One rank's shard of one unit passes through fp16, which a forward in fp16 cannot show."""

    @patch.after(FSDP, "__init__")
    def _(root, *args, **kwargs):
        if on_last_rank():
            for unit in trained_units(root)[-1:]:
                unit._flat_param.data.copy_(unit._flat_param.data.half())


@caught_by("rewrap.trains_on", "nested-adam", r"wrong gradients after 3 steps.*2× the reference")
def rewrap_forgets_to_average(patch):
    """Under a new root, trained units sum their gradients."""

    @patch.after(FSDP, "__init__")
    def _(root, *args, **kwargs):
        for unit in trained_units(root):
            unit._gradient_predivide_factor = unit._gradient_postdivide_factor = 1


@caught_by("rewrap.outer_parameters", "", "wrong output after 3 steps")
def rewrap_zeroes_outer_parameters(patch):
    """The old root's freed parameters come back as zeros."""

    @patch.before(FSDP, "__init__")
    def _(root, module, *args, **kwargs):
        if (flat := module._parameters.get("_flat_param")) is not None:
            whole = flat._full_param_padded
            whole.untyped_storage().resize_(whole.numel() * whole.element_size())
            whole.data.zero_()
