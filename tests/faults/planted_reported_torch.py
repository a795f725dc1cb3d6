"""Faults in torch's two libraries that they, or others, have had."""

import torch
from planting import caught_by, modelled_on
from torch.distributed import ReduceOp
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor

FSDP2 = "torch-fsdp2"
WRONG = "wrong gradients after 0 steps"


@modelled_on("https://github.com/pytorch/pytorch/pull/179443")
@caught_by("memory.wide_reduction", "hybrid", "the peak of backward: each layer")
def replicas_keep_the_wide_gradient_until_backward_ends(patch):
    """Under hybrid sharding, each unit holds what was reduced beside its narrower cast."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, gradient):
        if getattr(state, "_inter_node_pg", None):
            handle.reduced = gradient.detach()

    @patch.after(_runtime_utils, "_finalize_params")
    def _(state):
        if state._handle:
            state._handle.reduced = None


@modelled_on("https://github.com/pytorch/pytorch/pull/163130")
@caught_by("state.live_shards", "fp32-resident", "the kept state dict is stale", FSDP2)
def first_forward_pads_uneven_shards_anew(patch):
    """A short shard moves to new memory, and a state dict from before keeps the initial values."""
    plain = "type(self._sharded_param_data) is torch.Tensor"
    patch.rewrite(FSDPParam.reset_sharded_param, plain, "False")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/6550")
@caught_by("accumulate.offload", "fp32", WRONG, FSDP2)
def offloaded_passes_are_miscounted_in_the_first_step(patch):
    """The count of passes starts one off, so the second of a run replaces the first."""

    @patch.before(_fsdp_collectives, "foreach_reduce")
    def _(parameters, *args, **kwargs):
        for each in parameters:
            each.passes = getattr(each, "passes", 0) + 1
            if each.offload_to_cpu and each.passes == 2:
                each.sharded_param.grad = None


@modelled_on("https://github.com/facebookresearch/dinov3/pull/250")
@caught_by("train.gradient_mean", "nested", "exactly 2×", FSDP2)
def gradients_are_summed_and_not_averaged(patch):
    """Nothing divides the sum over the ranks."""

    @patch.around(_fsdp_collectives, "_get_gradient_divide_factors")
    def _(original, *args, **kwargs):
        return None, None, ReduceOp.SUM, ReduceOp.SUM


@modelled_on("https://github.com/KempnerInstitute/KempnerForge/pull/115")
@caught_by("state.resume_sharded", "adam-full-fp32", "optimizer state after loading", FSDP2)
def optimizer_that_never_stepped_takes_no_moments(patch):
    """A new optimizer has no tensors for a checkpoint to fill, and starts again from zero."""

    @patch.before(helpers, "_init_optim_state")
    def _(optimizer):
        if not optimizer.state:
            optimizer.was_empty = True

    @patch.after(helpers, "_load_optim_state_dict")
    def _(model, optimizers, *unused):
        for optimizer in optimizers:
            for state in optimizer.state.values() if hasattr(optimizer, "was_empty") else ():
                state.update({key: torch.zeros_like(value) for key, value in state.items()})


@modelled_on("https://github.com/NovaSky-AI/SkyRL/pull/2149")
@caught_by("state.sharded_model_only", "trained", "wrong (output|state) after 2 steps", FSDP2)
def step_after_loading_the_weights_alone_brings_back_the_old_ones(patch):
    """The optimizer of a model that has trained goes on from the weights before the load."""

    @patch.before(helpers, "_get_model_state_dict")
    def _(model, info):
        if not (info.full_state_dict or info.handle_optim):
            model.masters = {each: each.detach().clone() for each in model.parameters()}

    @patch.after(helpers, "_load_model_state_dict")
    def _(model, state, info):
        for each, master in vars(model).pop("masters", {}).items():
            each.master = master

    @patch.after(FSDPParamGroup, "finalize_backward")
    def _(group):
        for each in group.fsdp_params:
            if (master := vars(each.sharded_param).pop("master", None)) is not None:
                each.sharded_param.detach().copy_(master)


@modelled_on("https://github.com/pytorch/xla/pull/6862")
@caught_by("state.resume_sharded", "fp16", "wrong state after loading", FSDP2)
def sharded_checkpoint_has_no_master_weights(patch):
    """Under mixed precision a checkpoint has the weights as forward sees them."""

    @patch.around(helpers, "_get_model_state_dict")
    def _(original, model, info):
        state, low = original(model, info), model._get_fsdp_state()._mp_policy.param_dtype
        if info.full_state_dict or not low:
            return state
        shards = {name: each for name, each in state.items() if isinstance(each, DTensor)}
        return state | {name: each.to(low).to(each.dtype) for name, each in shards.items()}


@modelled_on("https://github.com/NVIDIA/Megatron-LM/issues/6314")
@caught_by("memory.grad_op", "fp32", "the peak of backward: each layer", FSDP2)
def kept_units_get_their_whole_gradients_all_at_once(patch):
    """Without resharding, backward starts by making room for the whole model's gradient."""

    @patch.before(FSDPParamGroup, "pre_backward")
    def _(group, *args):
        for unit in group.comm_ctx.post_forward_order:
            if not unit._reshard_after_forward and getattr(unit, "room", None) is None:
                sizes = [each._orig_size for each in unit.fsdp_params]
                unit.room = [torch.empty(size, device=unit.device) for size in sizes]

    @patch.after(FSDPParamGroup, "finalize_backward")
    def _(group):
        group.room = None


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/6357")
@caught_by("accumulate.options", "no-shard-fp32", WRONG)
def unsharded_gradients_are_overwritten(patch):
    """Without sharding, a pass writes its gradient over the one that it should add to."""

    @patch.before(_runtime_utils, "_pre_backward_hook")
    def _(state, module, handle, *args):
        if handle and not handle.uses_sharded_strategy and not handle._ran_pre_backward_hook:
            handle.flat_param.grad = None


@modelled_on("https://github.com/pytorch/pytorch/issues/93391")
@caught_by("precision.buffer_updates", "buffer-bf16", "torch.float32")
def state_dict_restores_the_dtype_of_one_buffer_only(patch):
    """Of several low-precision buffers, only the last is cast back for the state."""

    @patch.around(FullyShardedDataParallel, "state_dict")
    def _(original, model, *args, **kwargs):
        state, low = original(model, *args, **kwargs), model.mixed_precision.buffer_dtype
        if low and model._is_root:
            names = [name for name in model._buffer_names if name in state]
            for name in sorted(name for name in names if state[name].is_floating_point())[:-1]:
                state[name] = state[name].to(low)
        return state


@modelled_on("https://github.com/pytorch/pytorch/issues/143900")
@caught_by("precision.forward_dtypes", "param-none-reduce-none-buffer-fp16", "buffer in forward")
def buffer_dtype_is_ignored(patch):
    """Buffers are moved to the device, and keep their dtype."""
    patch.rewrite(_runtime_utils._cast_buffers_to_dtype_and_device, ", dtype=buffer_dtype", "")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/1069")
@caught_by("stream.prefetch_overlaps", "forward", "0 gathers can overlap")
def forward_prefetch_is_one_unit_behind(patch):
    """The place in the order of forward is off by one, so nothing is fetched ahead."""

    @patch.around(_runtime_utils, "_get_handle_to_prefetch")
    def _(original, state, handle):
        ahead = original(state, handle)
        return None if handle._training_state.name == "FORWARD" else ahead
