"""Faults that show only where two features meet, or in what a run leaves behind."""

import torch
from planted_call import in_example, in_fsdp2
from planting import caught_by, modelled_on
from torch.distributed import ReduceOp, _state_dict_utils
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FSDPModule, _unshard_param_utils, fully_sharded_data_parallel
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_common import is_bw
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from fsdp_conformance.adapters.torch_fsdp2.state import State
from tinyfsdp import ShardedModel
from tinyfsdp.unit import Unit


@modelled_on("https://github.com/NVIDIA-NeMo/Automodel/issues/3504")
@in_fsdp2("train.checkpointing_around", "bf16-once-trainable-stopping", "CheckpointError")
def a_recomputed_unit_does_not_cast_its_inputs(patch):
    """All that precedes a forward is left out during backward."""

    @patch.around(FSDPState, "_cast_forward_inputs")
    def _(original, state, args, kwargs):
        return (args, kwargs) if is_bw() else original(state, args, kwargs)


@in_fsdp2("precision.autocast_options", "offload", "wrong gradients after 0 steps")
def an_evaluation_under_autocast_drops_what_awaits_backward(patch):
    """It is taken to begin a new step."""

    @patch.after(FSDPParamGroup, "post_forward")
    def _(group, *args):
        if torch.is_autocast_enabled(group.device.type):
            group.reduce_grads = torch.is_grad_enabled()


@in_fsdp2("scale.one_rank", "bf16-offload", "wrong output after 1 step")
@in_fsdp2("hybrid.options", "bf16-offload", "wrong output after 1 step")
def an_offloaded_shard_is_cast_only_once(patch):
    """The copy on the device is kept from the first forward."""
    plain = FSDPParam.all_gather_inputs.fget

    def inputs(parameter):
        if not (parameter.offload_to_cpu and parameter.param_dtype):
            return plain(parameter)
        return vars(parameter).setdefault("cast", plain(parameter))

    patch.replace(FSDPParam, "all_gather_inputs", property(inputs))


@in_fsdp2("state.resume_one_rank", "whole", "wrong optimizer state after loading")
@in_fsdp2("hybrid.resume", "whole", "wrong optimizer state after loading")
def an_optimizer_state_is_loaded_only_on_a_flat_mesh_of_several_ranks(patch):
    """All else is taken to be unsharded, and to need nothing."""

    @patch.around(State, "load_optimizer_state")
    def _(original, sharded, state):
        mesh = next(sharded.module.parameters()).device_mesh
        if mesh.ndim == 1 and mesh.size() > 1:
            original(sharded, state)


@in_fsdp2("state.resume_wrapped", "whole", "Error")
def names_keep_the_prefix_of_the_checkpoint_wrapper(patch):
    """It is taken out of the state dict, and not out of the parameters' names."""

    @patch.around(helpers, "_get_fqns")
    def _(original, model, name, *args, **kwargs):
        return {name} if "_checkpoint" in name else original(model, name, *args, **kwargs)


@in_example("state.load_other_tensors", "strided-everywhere", "wrong state after loading")
def a_loaded_tensor_is_cut_in_the_order_of_its_memory(patch):
    """It is taken to be contiguous."""
    flat = "state[name].as_strided([state[name].numel()], [1])"
    patch.rewrite(ShardedModel.load_state_dict, "cut(state[name])", f"cut({flat})")


@in_fsdp2("ignored.options", "bf16", "wrong state after 1 step: a.weight")
def mixed_precision_casts_ignored_parameters(patch):
    """They are cast once, as nothing gathers them."""

    @patch.after(FSDPState, "_init_shared_state")
    def _(root):
        for each in root._modules[0].parameters():
            if type(each) is torch.nn.Parameter:
                each.data = each.data.to(root._mp_policy.param_dtype)


@caught_by("summon.strategies", "no-shard", "wrong state after")
def an_unsharded_summon_divides_by_the_ranks(patch):
    """It shows the mean of what it takes for a sum over the ranks."""

    @patch.before(_unshard_param_utils, "_unflatten_as_params")
    def _(state, module):
        if state.sharding_strategy.name == "NO_SHARD":
            state._handle.flat_param.detach().div_(2)


@modelled_on("https://github.com/pytorch/pytorch/issues/167856")
@in_fsdp2("module.unit_classes", "module-list", "does not support containers")
def containers_cannot_be_units(patch):
    """Not even those that have a forward."""

    @patch.before(_fsdp_init, "_validate_module")
    def _(module, name):
        if isinstance(module, torch.nn.ModuleList):
            raise ValueError(f"{name} does not support containers")


@modelled_on("https://github.com/pytorch/pytorch/pull/180428")
@in_fsdp2("call.loss_in_pieces", "apart-plain", "wrong gradients after 0 steps: b.weight")
def each_piece_replaces_the_gradient_of_the_last(patch):
    """A unit that is called outside the root begins a new step."""

    @patch.before(FSDPState, "_root_pre_forward")
    def _(state, module, *args):
        if state._is_root is False and state._state_ctx.iter_forward_root is None:
            module.zero_grad()


@modelled_on("https://github.com/pytorch/pytorch/pull/180666")
@in_fsdp2("stream.by_hand", "step-in-backward-offload", "stream race")
def a_hook_runs_before_its_gradient_has_reached_the_host(patch):
    """The copy does not block, although a hook is about to read it."""
    patch.rewrite(_fsdp_collectives.foreach_reduce, "and not has_post_acc_grad_hook", "")


@modelled_on("https://github.com/mindspore-ai/hyper-parallel/issues/694")
@in_fsdp2("memory.objects", "", "more objects behind")
def every_forward_leaves_a_hook_behind(patch):
    """They are kept in a list that is never cleared."""

    @patch.after(FSDPState, "_register_pre_backward_hook")
    def _(state, output):
        vars(state).setdefault("hooks", []).append(state._pre_backward)


@in_fsdp2("memory.loading_optimizer", "", "the peak of loading: each layer")
def whole_moments_go_to_the_device_before_they_are_cut(patch):
    """All of them, before the first is."""

    @patch.before(State, "load_optimizer_state")
    def _(sharded, state):
        device = sharded.recipe.device
        return [value.to(device) for each in state["state"].values() for value in each.values()]


@modelled_on("https://github.com/ByteDance-Seed/VeOmni/pull/862")
@caught_by("memory.clipping", "bf16", "the peak of clipping: each layer", "torch-orig-params")
def clipping_widens_all_gradients_at_once(patch):
    """The fp32 copies are held until the norm is known."""

    @patch.before(fully_sharded_data_parallel, "_get_grad_norm")
    def _(parameters, *args):
        return [each.grad.float() for each in parameters if each.grad is not None]


@in_fsdp2("memory.lora", "stored", "the peak of backward: each layer")
def partly_frozen_units_stay_gathered_until_backward_ends(patch):
    """Their frozen weights are taken to be in use still."""

    @patch.around(FSDPParamGroup, "reshard")
    def _(original, group):
        frozen = not all(each.sharded_param.requires_grad for each in group.fsdp_params)
        if not (frozen and group._training_state.name == "POST_BACKWARD"):
            original(group)

    @patch.after(FSDPParamGroup, "finalize_backward")
    def _(group):
        group._to_sharded()


@in_fsdp2("init.tunings", "", "under the tuning 'shard_placement_fn")
def a_meta_parameter_forgets_its_dimension(patch):
    """When it gets its memory, it is taken to be cut along the first."""

    @patch.around(FSDPParam, "_init_sharded_param")
    def _(original, parameter, whole, *args):
        original(parameter, whole, *args)
        if whole.is_meta:
            parameter.fsdp_placement = type(parameter.fsdp_placement)(0)


@modelled_on("https://github.com/huggingface/trl/pull/4693")
@in_fsdp2("call.generation_gathered", "plain", "wrong output after 2 steps")
def a_unit_that_was_gathered_by_hand_is_never_freed_again(patch):
    """Training then goes on with the weights of that time."""

    @patch.after(FSDPModule, "unshard")
    def _(unit, **kwargs):
        unit._get_fsdp_state()._fsdp_param_group.by_hand = True

    @patch.around(FSDPParamGroup, "reshard")
    def _(original, group):
        if not hasattr(group, "by_hand"):
            original(group)


@modelled_on("https://github.com/pytorch/pytorch/pull/180665")
@in_fsdp2("stream.combinations", "two-by-two-offload", "stream race")
def an_offloaded_gradient_is_freed_while_it_is_copied(patch):
    """Under hybrid sharding, nothing keeps the reduced buffer until the copy to the host is
    over."""

    @patch.after(FSDPParamGroup, "post_backward")
    def _(group, *args):
        if group.fsdp_params[0].offload_to_cpu:
            group._all_reduce_state = None


@in_fsdp2("init.from_state", "frozen-plain", "wrong gradients after 0 steps: blocks.0")
def a_model_that_starts_from_a_state_is_all_trainable(patch):
    """The loaded tensors become new parameters."""

    @patch.after(helpers, "_load_model_state_dict")
    def _(model, *args):
        model.requires_grad_()


@modelled_on("https://github.com/axolotl-ai-cloud/axolotl/pull/3597")
@in_fsdp2("memory.from_state", "", "after starting: each layer")
def a_loaded_shard_is_a_view_of_the_whole_tensor(patch):
    """So the whole stays on every device."""
    patch.rewrite(_state_dict_utils._distribute_tensors, ".detach().clone()", ".detach()")


@modelled_on("https://github.com/Wan-Video/Wan2.1/pull/277")
@in_example("memory.released", "inference", "a dropped model leaves")
def a_registry_keeps_all_units(patch):
    """So no model is ever freed."""
    registry = []
    patch.after(Unit, "__init__")(lambda unit, *args: registry.append(unit))


@in_fsdp2("device.cpu_training", "plain", "exactly 2×")
def gradients_on_the_cpu_are_only_summed(patch):
    """Its backend is taken to have no average, and nothing divides in its place."""

    @patch.around(_fsdp_collectives, "_get_gradient_divide_factors")
    def _(original, shards, replicas, dtype, device, *args):
        summed = (None, None, ReduceOp.SUM, ReduceOp.SUM)
        return summed if device == "cpu" else original(shards, replicas, dtype, device, *args)


@modelled_on("https://github.com/pytorch/pytorch/pull/188990")
@in_fsdp2("device.cpu_to_cpu", "state", "should be readable, but is freed")
def what_is_moved_to_the_cpu_is_freed_where_it_was(patch):
    """Even if that was the CPU."""

    @patch.around(State, "rank0_state_dict")
    def _(original, sharded):
        state = original(sharded)
        if state and sharded.recipe.device.type == "cpu":
            state["head.bias"].untyped_storage().resize_(0)
        return state


@in_example("module.defaults", "bf16-plain", "the default changed the step")
def the_reductions_buffer_has_the_default_dtype(patch):
    """It is made without one."""
    patch.rewrite(Unit.reduce, "self.slots[0].padded.dtype", "torch.get_default_dtype()")


@in_fsdp2("state.resume_arrangements", "unwrapped-root-sharded", "wrong state after loading")
def a_root_that_is_no_unit_loads_nothing(patch):
    """Only the root's own hook takes up a checkpoint."""

    @patch.around(State, "load_shards")
    def _(original, sharded, *args, **kwargs):
        if isinstance(sharded.module, FSDPModule):
            original(sharded, *args, **kwargs)


@in_example("clip.fp16_gradients", "", "not finite")
def the_norm_is_squared_in_the_gradients_dtype(patch):
    """fp16 holds no square of more than 256."""
    widened = "norm.to(torch.promote_types(norm.dtype, torch.float32))"
    patch.rewrite(ShardedModel.clip_grad_norm, widened, "norm")


@modelled_on("https://github.com/pytorch/pytorch/issues/178142")
@caught_by("stream.offload_options", "forward-no-shard", "stream race.*memory was freed")
def an_unsharded_unit_is_offloaded_after_each_use(patch):
    """Its copy on the device is freed while the compute stream may still read it."""

    @patch.after(FlatParamHandle, "post_reshard")
    def _(handle):
        if handle._offload_params and not handle.uses_sharded_strategy:
            handle._use_unsharded_views(as_params=False)
