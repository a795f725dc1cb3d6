"""Faults in leaving ignored modules alone."""

import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _init_utils, _runtime_utils, _wrap_utils


@caught_by("ignored.differ_by_rank", "root-untold-adam", r"wrong gradients.*block\.1\.1\.")
def second_ignored_module_is_frozen(patch):
    """Only one of a unit's ignored modules gets gradients."""

    @patch.before(FSDP, "__init__")
    def _(unit, module, ignored_modules=(), **kwargs):
        for extra in ignored_modules[1:]:
            extra.requires_grad_(False)


@caught_by("ignored.stay_local", "in-unit-policy", r"wrong local gradient.*inner\.entry")
def ignored_gradients_are_averaged(patch):
    """Ignored parameters are treated as replicated."""

    @patch.after(_runtime_utils, "_post_backward_final_callback")
    def _(state, module):
        for weight in module.parameters():
            if weight in state._ignored_params:
                dist.all_reduce(weight.grad.div_(state.world_size))


@caught_by("ignored.contains_unit", "sgd", "hold more than its 49 elements")
def module_around_a_unit_is_not_ignored(patch):
    """The plain parameters of an ignored module that contains a unit are sharded after all."""

    @patch.around(_init_utils, "_get_ignored_modules")
    def _(original, root, ignored):
        return original(root, [each for each in ignored or () if not FSDP.fsdp_modules(each)])


@caught_by("ignored.unit_refused", "grandchild", "IGNORED_UNIT.*got no error")
def ignored_unit_is_dropped(patch):
    """A unit among the ignored modules is passed over in silence."""

    @patch.around(_init_utils, "_get_ignored_modules")
    def _(original, root, ignored):
        return original(root, [each for each in ignored or () if not isinstance(each, FSDP)])


@caught_by("ignored.state_dict", "in-unit-trained", r"copies of the ignored \['inner.entry.bias")
def state_dict_copies_an_ignored_parameter(patch):
    """On the last rank one ignored parameter is cloned."""

    @patch.around(FSDP, "state_dict")
    def _(original, unit, *args, **kwargs):
        state = original(unit, *args, **kwargs)
        if unit._is_root and on_last_rank():
            state["inner.entry.bias"] = state["inner.entry.bias"].clone()
        return state


@modelled_on("https://github.com/pytorch/pytorch/issues/104258")
@caught_by("ignored.stay_local", "in-unit-stages", r"inner\.entry")
def inner_units_are_not_told_what_to_ignore(patch):
    """Only the root of a policy leaves the ignored parameters alone."""

    @patch.before(_wrap_utils, "_auto_wrap")
    def _(root, policy, modules, parameters, inner_arguments, wrapper):
        inner_arguments["ignored_states"] = None
