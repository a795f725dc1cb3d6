"""Faults in what FSDP2 gathers, frees and waits for in forward and backward."""

from functools import partial

import torch
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

caught = partial(caught_by, impl="torch-fsdp2")


@modelled_on("https://github.com/pytorch/pytorch/issues/176076")
@caught("wrap.tied_parameters", "embedding-sgd", "wrong output after 1 step")
def padded_shard_of_a_tied_weight_is_never_updated(patch):
    """The last rank gathers a tied weight from a padded copy that the optimizer does not step."""

    @patch.after(FSDPParam, "reset_sharded_param")
    def _(parameter):
        padded = parameter.sharded_size != parameter.padded_sharded_param_size
        if parameter._module_info.shared_modules and padded and on_last_rank():
            parameter._sharded_param_data = parameter._sharded_param_data.clone()


@modelled_on("https://github.com/pytorch/pytorch/issues/111623")
@caught("ignored.differ_by_rank", "root-told-sgd", "issued different collectives")
def inner_units_shard_what_is_ignored(patch):
    """The list of ignored parameters reaches only a unit that has other units inside it."""

    def lost(modules):
        inner = [each for module in modules for each in module.modules() if each is not module]
        return not any(hasattr(each, "_get_fsdp_state") for each in inner)

    @patch.around(_fsdp_init, "_get_managed_modules")
    def _(original, modules, ignored=None, *args, **kwargs):
        if ignored and lost(modules):
            ignored.clear()
        return original(modules, ignored, *args, **kwargs)


@modelled_on("https://github.com/pytorch/pytorch/issues/105371")
@caught("train.freeze_later", "trainable-first-full", "after 2 steps: inner.*all are zero")
def thawing_does_not_reach_the_gathered_parameter(patch):
    """A parameter that was once gathered while frozen computes no gradient ever after."""

    @patch.after(FSDPParam, "to_unsharded")
    def _(parameter):
        if not parameter.sharded_param.requires_grad:
            parameter.was_frozen = True
        if getattr(parameter, "was_frozen", False):
            parameter.unsharded_param.requires_grad_(False)


@caught("device.moves_inputs", "keyword", "wrong input gradient.*is missing")
def keyword_inputs_lose_their_gradient_on_the_way_to_the_device(patch):
    """A tensor that is passed by keyword is moved outside autograd."""

    @patch.around(FSDPState, "_root_pre_forward")
    def _(original, state, module, args, kwargs):
        args, moved = original(state, module, args, kwargs)
        cut = [k for k, v in moved.items() if torch.is_tensor(v) and v.device != kwargs[k].device]
        return args, moved | {name: moved[name].detach() for name in cut}


@modelled_on("https://github.com/pytorch/pytorch/issues/149029")
@caught("memory.peaks", "", "peak of evaluation: each layer")
def evaluation_leaves_inner_units_gathered(patch):
    """After a forward without gradients, no unit is freed."""

    @patch.around(FSDPParamGroup, "reshard")
    def _(original, group):
        if torch.is_grad_enabled() or group._training_state.name != "FORWARD":
            original(group)


@caught("memory.no_sync", "", "between backward passes: each layer")
def no_sync_leaves_units_gathered_after_backward(patch):
    """A backward that reduces nothing frees nothing either."""

    @patch.around(FSDPParamGroup, "reshard")
    def _(original, group):
        if group.reduce_grads or group._training_state.name != "POST_BACKWARD":
            original(group)


@caught("comm.no_sync_gathers", "grad-op", "the model is gathered, and must be from 0 to 1")
def kept_units_are_gathered_again_under_no_sync(patch):
    """Under `no_sync`, units that should stay gathered until backward are freed after forward."""

    @patch.after(FSDPParamGroup, "post_forward")
    def _(group, *unused):
        if not group.reduce_grads and group._module_fqn:
            group._to_sharded()


@modelled_on("https://github.com/facebookresearch/fairscale/pull/496")
@caught("stream.offload", "fp32", "stream race.*on the host")
def optimizer_does_not_wait_for_offloaded_gradients(patch):
    """Backward returns while gradients are still on their way to the CPU."""

    @patch.before(FSDPParamGroup, "finalize_backward")
    def _(group):
        for each in group.fsdp_params:
            each.grad_offload_event = None


@modelled_on("https://github.com/pytorch/pytorch/pull/180889")
@caught("stream.hybrid", "bf16", "stream race.*was freed.*foreach_reduce")
def buffer_is_freed_while_replicas_still_reduce_it(patch):
    """Nothing holds the low-precision buffer of the reduction across replicas until that ends."""

    @patch.after(FSDPParamGroup, "post_backward")
    def _(group, *unused):
        group._all_reduce_state = None


@modelled_on("https://github.com/ROCm/pytorch/pull/3501")
@caught("stream.training", "plain", "stream race.*was freed.*reduce_scatter")
def input_of_a_reduction_is_freed_too_early(patch):
    """The gradients that a reduce-scatter reads can be overwritten before it has run."""

    @patch.after(FSDPParamGroup, "post_backward")
    def _(group, *unused):
        group.comm_ctx.reduce_scatter_state = None
        group.comm_ctx.reduce_scatter_states = []


@caught("stream.prefetch_overlaps", "backward", "0 gathers can overlap")
def backward_prefetch_stops_after_the_first_step(patch):
    """From its second backward on, a unit no longer starts the gather of the next one."""

    @patch.around(FSDPParamGroup, "_backward_prefetch")
    def _(original, group):
        if not getattr(group, "has_prefetched", False):
            original(group)
        group.has_prefetched = True
