"""Faults that began as mutants of the example, and that no clause killed at first."""

from planting import caught_by

from tinyfsdp import ShardedModel
from tinyfsdp.unit import Unit


@caught_by("clip.no_gradients", "l2", "the norm is 1.41", impl="tinyfsdp")
def the_norm_of_no_gradients_is_not_zero(patch):
    """A rank without gradients adds a placeholder to the norm."""
    clip = ShardedModel.clip_grad_norm
    patch.rewrite(clip, "get_total_norm(grads,", "get_total_norm(grads or [torch.ones(1)],")


@caught_by("precision.mixed_dtypes", "first", "wrong output after 0 steps", impl="tinyfsdp")
def all_parameters_travel_in_the_first_ones_dtype(patch):
    """Parameters of several dtypes are accepted, and gathered together."""
    patch.rewrite(ShardedModel.__init__, "}) > 1", "}) > 2")


@caught_by("wrap.aliased_parameter", "", "wrong gradients after 0 steps", impl="tinyfsdp")
def no_gradient_comes_through_a_second_name(patch):
    """Where one module has two names for a parameter, the second gets a detached whole."""

    @patch.after(Unit, "show")
    def _(unit, wholes):
        for slot, whole in zip(unit.slots, wholes, strict=True):
            for owner, name in slot.places[1:]:
                if owner is slot.places[0][0]:
                    vars(owner)[name] = whole.detach()
