"""Faults in choosing units and in dividing their state."""

import torch.distributed as dist
from planting import caught_by, on_last_rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import ShardingStrategy, _runtime_utils, wrap
from torch.distributed.fsdp._flat_param import FlatParamHandle


@caught_by("wrap.listed_units", "nested", r"wrong state after 0 steps.*1 of")
def sharding_rounds_one_element(patch):
    """The first element of the last rank's shard goes through half precision."""

    @patch.after(FlatParamHandle, "shard")
    def _(handle):
        if on_last_rank():
            handle.flat_param.data[0] = handle.flat_param.data[0].half()


@caught_by("wrap.parameters_divided", "nested", "must divide .* elements of parameters")
@caught_by("wrap.gradients_divided", "nested", "must divide .* elements of gradients")
@caught_by("wrap.optimizer_state_divided", "nested", "must divide .* elements of Adam's exp_avg")
@caught_by("wrap.by_hand", "nested", r"unit 'inner\.core'.* hold more than its 35 elements")
def first_unit_is_replicated(patch):
    """One unit is not sharded. All numbers stay right."""
    strategies = [ShardingStrategy.NO_SHARD]

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, **arguments):
        original(unit, module, sharding_strategy=strategies and strategies.pop(), **arguments)


@caught_by("wrap.memory_divided", "", "after sharding the device holds")
def whole_copy_is_kept(patch):
    """The last rank keeps each unit's unsharded parameters."""

    @patch.before(FlatParamHandle, "shard")
    def _(handle):
        if on_last_rank():
            handle.spare = handle.flat_param.detach().clone()


@caught_by("wrap.freed_after_use", "nested", r"after forward, \['inner.core'\] are still gathered")
def unit_inside_a_unit_is_not_freed(patch):
    """The first unit to finish its forward stays gathered."""

    @patch.around(_runtime_utils, "_post_forward_reshard")
    def _(original, state, handle):
        if handle and handle._post_forward_index == 0:
            _runtime_utils._reshard(state, handle, False)
        else:
            original(state, handle)


@caught_by("wrap.kept_until_backward", "", "after forward, .* are freed already")
def strategy_is_dropped(patch):
    """Every strategy is full sharding."""

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, sharding_strategy=None, **arguments):
        original(unit, module, **arguments)


@caught_by("wrap.size_policy", "just-reached", "must make 'stem' a unit")
def size_threshold_is_too_high(patch):
    """A module that is a little over the given size is passed over."""

    @patch.before(FSDP, "__init__")
    def _(unit, module, auto_wrap_policy=None, **arguments):
        if auto_wrap_policy:
            auto_wrap_policy.keywords["min_num_params"] += 3


@caught_by("wrap.class_policy", "nested", r"must make 'inner\.entry' a unit")
def outermost_instance_wins(patch):
    """An instance inside another is no unit."""

    @patch.around(wrap.ModuleWrapPolicy, "_run_policy")
    def _(original, *args, **kwargs):
        chosen = original(*args, **kwargs)
        inner = {child for module in chosen for child in module.children()}
        return {module: arguments for module, arguments in chosen.items() if module not in inner}


@caught_by("wrap.always_policy", "", "must make 'inner' a unit")
def only_leaves_are_always_wrapped(patch):
    """A module with children is no unit."""

    @patch.around(wrap, "always_wrap_policy")
    def _(original, module, recurse, **arguments):
        return recurse or not list(module.children())


@caught_by("wrap.units_without_parameters", "sgd", "wrong input gradient")
def empty_unit_averages_what_passes(patch):
    """A unit without parameters divides the gradient of its output by the number of ranks."""

    @patch.before(_runtime_utils, "_register_pre_backward_hooks")
    def _(state, module, output, handle):
        if handle is None:
            output.register_hook(lambda grad: grad / state.world_size)


@caught_by("wrap.small_parameters", "nested-sgd", "wrong gradients.*1 of 1 elements")
def rank_without_a_shard_sends_nothing(patch):
    """A rank that holds only padding of a unit contributes no gradient to it."""

    @patch.before(_runtime_utils, "_reduce_grad")
    def _(state, handle):
        if handle.flat_param.grad.numel() <= state.rank:
            handle.flat_param.grad.zero_()


@caught_by("wrap.tied_parameters", "embedding-sgd", r"wrong gradients.*embedding\.weight")
def tied_parameters_come_apart(patch):
    """Each use of a parameter gets a copy of its own."""

    @patch.before(FSDP, "__init__")
    def _(unit, module, **arguments):
        first = dict(module.named_parameters())
        for name, weight in list(module.named_parameters(remove_duplicate=False)):
            if name not in first:
                path, _, leaf = name.rpartition(".")
                setattr(module.get_submodule(path), leaf, nn.Parameter(weight.detach().clone()))


@caught_by("wrap.unwrapped_root", "full", r"wrong gradients.*inner\.")
def second_root_sums_its_gradients(patch):
    """Only the first root of a backward divides by the number of ranks."""
    roots = []

    @patch.before(_runtime_utils, "_reduce_grad")
    def _(state, handle):
        if state._is_root:
            roots.append(state)
            if state is not roots[0]:
                handle.flat_param.grad.mul_(state.world_size)


@caught_by("wrap.subgroup", "sgd", "wrong gradients.*exactly 0.5×")
@caught_by("wrap.experts", "adam", r"wrong gradients.*block\.expert.*exactly 0.5×")
def mean_is_over_the_world(patch):
    """Gradients are divided by the size of the world, and not by that of the unit's group."""

    @patch.before(_runtime_utils, "_reduce_grad_no_shard")
    def _(state, handle):
        handle.flat_param.grad.mul_(state.world_size / dist.get_world_size())
