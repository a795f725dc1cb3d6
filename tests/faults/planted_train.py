"""Faults in forward, backward and the gradients that they leave."""

import dataclasses
from collections import Counter, defaultdict

import torch
import torch.distributed as dist
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle

from fsdp_conformance.adapters.torch_like import TorchLikeSharded

ORIG = "torch-orig-params"


def divide_by_forwards(patch, counts):
    """Divide an inner unit's gradient by its number of forwards, of those that `counts` accepts."""
    forwards = Counter()

    @patch.before(_runtime_utils, "_pre_forward")
    def _(state, handle, *args):
        forwards[handle] += counts()

    @patch.before(_runtime_utils, "_reduce_grad")
    def _(state, handle):
        if not state._is_root:
            handle.flat_param.grad.div_(forwards.pop(handle, 1) or 1)


def in_backward():
    return torch._C._current_graph_task_id() != -1


@caught_by("train.steps", "nested-adam", "wrong gradients after 1 step: .*1 of")
@caught_by("train.gradient_mean", "nested", "wrong gradients after 1 step: .*1 of")
def one_element_is_off_once(patch):
    """In the second step, on the last rank, one element of each inner unit is 0.1 % too large."""
    steps = Counter()

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, shard):
        steps[handle] += 1
        if steps[handle] == 2 and on_last_rank() and not state._is_root:
            shard[0] *= 1.001


@caught_by("train.options", "grad-op-offload", "wrong gradients after 0 steps: .*1 of")
def offload_misses_an_element(patch):
    """On the last rank, the first element of a gradient does not reach the CPU."""

    @patch.before(_runtime_utils, "_offload_grad")
    def _(state, handle, shard):
        if handle._offload_params and on_last_rank():
            shard[0] = 0


@caught_by("train.uneven_batches", "no-input-grad", "wrong gradients after 0 steps")
def mean_is_weighted_by_batch_size(patch):
    """A rank with more rows counts for more."""
    shares = []

    @patch.before(_runtime_utils, "_root_pre_forward")
    def _(state, module, args, kwargs):
        rows = torch.tensor(float(len(args[0])), device=args[0].device)
        dist.all_reduce(rows)
        shares.append(len(args[0]) * state.world_size / rows.item())

    @patch.before(_runtime_utils, "_reduce_grad")
    def _(state, handle):
        handle.flat_param.grad.mul_(shares[-1])


@caught_by("train.zero_grad", "in-place-sgd", "wrong gradients after 1 step")
@caught_by("train.zero_grad_options", "grad-op-resident", "wrong gradients after 1 step")
def zeroed_gradient_comes_back(patch):
    """Backward accumulates into a private copy, which only `set_to_none` clears."""

    @patch.after(FlatParamHandle, "prepare_gradient_for_optim")
    def _(handle):
        handle.private = handle.flat_param.grad.clone()

    @patch.after(FlatParamHandle, "prepare_gradient_for_backward")
    def _(handle):
        if hasattr(handle.flat_param, "_saved_grad_shard"):
            handle.flat_param._saved_grad_shard = handle.private


@caught_by("train.unit_parameter_groups", "momentum", "wrong output after 1 step")
@caught_by("train.parameter_groups", "full-adamw", "wrong output after 1 step", impl=ORIG)
def group_loses_its_weight_decay(patch):
    """A group of sharded parameters gets the optimizer's default."""

    @patch.before(torch.optim.Optimizer, "add_param_group")
    def _(optimizer, group):
        if any(hasattr(weight, "_fsdp_flattened") for weight in group["params"]):
            group.pop("weight_decay", None)


@caught_by("train.structures", "dict", "wrong input gradient")
@caught_by("train.dataclasses", "", "wrong input gradient")
def only_the_first_output_is_followed(patch):
    """No gradient flows through the last entry of what an inner unit returns."""

    @patch.before(_runtime_utils, "_register_pre_backward_hooks")
    def _(state, module, output, handle):
        if not (state._is_root or torch.is_tensor(output)):
            entries = vars(output) if dataclasses.is_dataclass(output) else output
            list(entries.values())[-1].register_hook(torch.zeros_like)


@caught_by("train.outside_modules", "frozen-entry", "wrong input gradient.*exactly 0.5×")
def gradient_is_divided_on_its_way_out(patch):
    """What flows back into another module is divided by the number of ranks."""

    @patch.after(_runtime_utils, "_root_pre_forward")
    def _(state, module, args, kwargs):
        if state._is_root and not args[0].is_leaf:
            args[0].register_hook(lambda grad: grad / state.world_size)


@caught_by("train.reduction_hook", "grad-op", "the hook's gradients are not used")
def inner_units_get_no_hook(patch):
    """The hook is registered on the root alone."""

    @patch.after(FSDP, "register_comm_hook")
    def _(root, state, hook):
        for unit in FSDP.fsdp_modules(root)[1:]:
            unit._comm_hook = None


@caught_by("train.unit_called_twice", "in-a-row-adam", r"wrong gradients.*blocks\.1.*exactly 0.5×")
@caught_by("train.joint_backward", "nested-sgd", "wrong gradients.*exactly 0.5×")
@caught_by("train.reuse_options", "grad-op-offload", "wrong gradients after 0 steps")
@caught_by("train.abandoned_forward", "nested", "wrong gradients.*exactly 0.5×")
def gradient_is_a_mean_over_calls(patch):
    """Calls of an inner unit are averaged instead of summed."""
    divide_by_forwards(patch, lambda: torch.is_grad_enabled() and not in_backward())


@caught_by("train.checkpointing", "around-two-sgd", "wrong gradients.*exactly 0.5×")
@caught_by("train.checkpointing_options", "full-resident-around", "wrong gradients.*exactly 0.5×")
@caught_by("train.reentrant_checkpointing", "full-resident-around", "wrong gradients.*0.5×")
@caught_by("train.evaluation_options", "grad-op", "wrong gradients.*exactly 0.5×")
def every_forward_counts_as_a_batch(patch):
    """Recomputation and evaluation are taken for further batches of one step."""
    divide_by_forwards(patch, lambda: True)


@caught_by("train.changing_order", "", "wrong gradients after 2 steps")
def order_of_the_first_step_is_assumed(patch):
    """A unit that runs at another position than it first did loses its gradient."""
    positions = {}

    @patch.before(_runtime_utils, "_reduce_grad")
    def _(state, handle):
        if positions.setdefault(handle, handle._post_forward_index) != handle._post_forward_index:
            handle.flat_param.grad.zero_()


@caught_by("train.evaluation", "nested-sgd", "wrong output after 0 steps")
def mode_stops_at_inner_units(patch):
    """Inner units stay in training mode."""

    @patch.after(FSDP, "train")
    def _(unit, mode=True):
        for inner in FSDP.fsdp_modules(unit)[1:]:
            inner.module.training = True


@caught_by("train.frozen_units", "innermost-sgd", r"wrong gradients.*inner\.core")
@caught_by("train.partly_frozen", "full-resident-adamw", r"wrong gradients.*stem\.weight", ORIG)
def sharding_thaws_parameters(patch):
    """Shards always require a gradient."""

    @patch.before(FSDP, "__init__")
    def _(unit, module, **arguments):
        for weight in module.parameters():
            weight.requires_grad = True


@caught_by("train.freeze_later", "trainable-first-full", r"wrong gradients after 1 step: inner\.")
def freezing_is_lost_on_a_unit(patch):
    """`requires_grad_` does nothing to a wrapped module."""
    patch.skip(FSDP, "requires_grad_")


def fill_idle_units(patch, fill):
    """Give a unit that got no gradient `fill` of its last one."""
    last = {}

    @patch.after(FlatParamHandle, "prepare_gradient_for_optim")
    def _(handle):
        flat = handle.flat_param
        if flat.grad is None and handle in last:
            flat.grad = fill(last[handle])
        elif flat.grad is not None:
            last[handle] = flat.grad.clone()


@caught_by("train.unused_units", "used-at-first", r"wrong gradients after 1 step: blocks\.1")
def idle_unit_keeps_its_last_gradient(patch):
    """A unit that did not run is stepped with the gradient of the step before."""
    fill_idle_units(patch, torch.clone)


@caught_by("train.unused_units_rest", "full", "wrong output after 2 steps")
def idle_unit_gets_zeros(patch):
    """A unit that did not run is stepped with a gradient of zeros."""
    fill_idle_units(patch, torch.zeros_like)


@caught_by("train.unused_parameters", "inner", r"wrong gradients after 2 steps: inner\.a")
def gradient_buffer_is_not_cleared(patch):
    """The place of an unused parameter keeps what an earlier step left there."""
    buffers = defaultdict(float)

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, shard):
        buffers[handle] = shard.copy_(torch.where(shard == 0, buffers[handle], shard)).clone()


@caught_by("train.group_key_order", "", "wrong state after 1 step")
def a_group_that_starts_with_a_setting_is_dropped(patch):
    """A group's first value is taken for its parameters."""

    @patch.after(TorchLikeSharded, "rebuild_optimizer")
    def _(sharded):
        groups = sharded.optimizer.param_groups
        groups[:] = [each for each in groups if isinstance(next(iter(each.values())), list)]
