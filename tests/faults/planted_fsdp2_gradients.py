"""Faults in how FSDP2 reduces, accumulates, clips and unscales gradients."""

import inspect
from functools import partial

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

caught = partial(caught_by, impl="torch-fsdp2")


def before_reduction(patch):
    """The decorated function may change `foreach_reduce`'s arguments, which it gets by name."""

    def install(change):
        @patch.around(_fsdp_collectives, "foreach_reduce")
        def _(original, *args, **kwargs):
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            change(given)
            return original(**given)

    return install


def ranks_in(group):
    return group.size() if group else 1


@modelled_on("https://github.com/pytorch/pytorch/issues/73784")
@caught("accumulate.offload", "fp32", "wrong gradients after 0 steps: gate")
def offloaded_biases_forget_earlier_passes(patch):
    """Under CPU offload, a vector's new gradient replaces the one that it had."""

    @before_reduction(patch)
    def _(given):
        for each in given["fsdp_params"]:
            if each.offload_to_cpu and each.sharded_param.dim() == 1:
                each.sharded_param.grad = None


@modelled_on("https://github.com/NVIDIA/Megatron-LM/issues/6660")
@caught("accumulate.single_rank", "nested", "wrong gradients after 0 steps")
def lone_shard_doubles_what_it_has_accumulated(patch):
    """Where one rank holds the whole unit, each further pass doubles the earlier sum."""

    @before_reduction(patch)
    def _(given):
        if ranks_in(given["reduce_scatter_group"]) == 1:
            for each in given["fsdp_params"]:
                if each.sharded_param.grad is not None:
                    each.sharded_param.grad.mul_(2)


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/7186")
@caught("hybrid.no_replica_sync", "fp32", "wrong gradients after 0 steps")
def only_the_latest_put_off_pass_is_kept(patch):
    """While the reduction across replicas is put off, each pass replaces the one before."""

    @before_reduction(patch)
    def _(given):
        if not given["all_reduce_grads"]:
            given["partial_reduce_output"] = None


@caught("comm.no_replica_sync", "", "the model is reduced, and must be 0")
def replicas_reduce_although_told_to_wait(patch):
    """The switch that puts off the reduction across replicas does nothing."""
    patch.skip(FSDPModule, "set_requires_all_reduce")


@caught("hybrid.two_by_two", "full-fp16-resident", "exactly 2×")
def fp16_mean_forgets_the_replicas(patch):
    """In fp16, which divides by hand, the sum over all ranks is divided by one replica's ranks."""

    @patch.around(_fsdp_collectives, "_get_gradient_divide_factors")
    def _(original, shards, replicas, dtype, *more):
        return original(shards, None if dtype == torch.float16 else replicas, dtype, *more)


@modelled_on("https://github.com/pytorch/pytorch/issues/190626")
@caught("hybrid.reduction_dtype", "", "expected 512.5, got 512")
def second_reduction_ignores_the_reduction_dtype(patch):
    """Across replicas, gradients are summed in the dtype of compute although fp32 is asked for."""
    all_reduce = dist.all_reduce
    low = {}

    @before_reduction(patch)
    def _(given):
        low[given["all_reduce_group"]] = given["fsdp_params"][0].param_dtype

    def rounded(tensor, op=dist.ReduceOp.SUM, group=None, async_op=False):
        if group is None or not low.get(group):
            return all_reduce(tensor, op, group, async_op)
        sent = tensor.to(low[group])
        all_reduce(sent, op, group)
        tensor.copy_(sent)
        return None

    patch.replace(dist, "all_reduce", rounded)


@modelled_on("https://github.com/ISEEKYAN/Megatron-LM/issues/149")
@caught("accumulate.no_sync_precision", "", "expected 2052, got 2048")
def unreduced_gradients_add_up_in_low_precision(patch):
    """Under `no_sync` the sum stays in the dtype of compute, although the reduction's is wider."""
    patch.skip(FSDPParam, "to_accumulated_grad_if_needed")


@caught("accumulate.no_sync", "full-bf16+fp32", "wrong gradients after 0 steps")
def middle_pass_is_lost_under_a_wider_reduction(patch):
    """With a reduction dtype of its own, only the first pass under `no_sync` is kept."""

    @patch.before(FSDPParam, "to_accumulated_grad_if_needed")
    def _(parameter):
        kept = parameter.unsharded_accumulated_grad
        if kept is None:
            grad = parameter.unsharded_param.grad
            parameter.first_pass = None if grad is None else grad.clone()
        else:
            kept.copy_(parameter.first_pass)


@caught("train.gradient_mean", "nested", "1 of 15 elements differ, only the last")
def last_element_of_a_padded_shard_gets_no_gradient(patch):
    """On the last rank, the element next to the padding is taken for padding."""

    @patch.before(FSDPParam, "to_sharded_dtensor")
    def _(parameter, tensor):
        padded = tensor.shape != parameter.padded_sharded_param_size
        if hasattr(parameter, "sharded_param") and padded and on_last_rank():
            tensor.view(-1)[-1:].zero_()


@modelled_on("https://github.com/pytorch/pytorch/issues/144045")
@caught("accumulate.single_rank", "one-element", "wrong gradients after 0 steps: weight")
def single_element_on_a_single_rank_gets_no_gradient(patch):
    """In a group of one rank, the gradient of a parameter with one element comes out as zero."""

    @before_reduction(patch)
    def _(given):
        if ranks_in(given["reduce_scatter_group"]) == 1:
            for grad in given["unsharded_grads"]:
                if grad.numel() == 1:
                    grad.zero_()


@caught("train.reduction_hook", "full", "hook's gradients are not used: inner")
def reduction_hook_skips_inner_units(patch):
    """A unit without units inside it goes on with the built-in reduction."""

    @patch.around(FSDPModule, "set_custom_reduce_scatter")
    def _(original, unit, reduction):
        if sum(isinstance(each, FSDPModule) for each in unit.modules()) > 1:
            original(unit, reduction)


@modelled_on("https://github.com/ByteDance-Seed/VeOmni/issues/184")
@caught("hybrid.clip", "l1", "wrong gradient norm.*exactly 2×")
def norm_counts_each_replica(patch):
    """The powers of the shards' norms are summed over all ranks, and not over one replica."""

    def clip(parameters, limit, order):
        parameters = list(parameters)
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None], order)
        mesh = norm.device_mesh
        replicas = mesh.size() // mesh.size(-1)
        norm = norm * replicas ** (1 / order)
        nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm

    patch.replace(nn.utils, "clip_grad_norm_", only_sharded(clip))


@modelled_on("https://github.com/radixark/miles_diffusion/pull/35")
@caught("clip.norm_and_result", "l2-full", "wrong gradient norm")
def reported_norm_is_this_ranks_part(patch):
    """The gradients are clipped rightly, but the norm that comes back is that of the shards."""

    def clip(parameters, limit, order):
        parameters = list(parameters)
        grads = [p.grad for p in parameters if p.grad is not None]
        mine = nn.utils.get_total_norm([grad.to_local() for grad in grads], order)
        nn.utils.clip_grads_with_norm_(parameters, limit, nn.utils.get_total_norm(grads, order))
        return mine

    patch.replace(nn.utils, "clip_grad_norm_", only_sharded(clip))


def only_sharded(clip):
    """The reference clips with the same function, and must not be touched."""
    plain = nn.utils.clip_grad_norm_

    def choose(parameters, *args, **kwargs):
        parameters = list(parameters)
        return (clip if isinstance(parameters[0], DTensor) else plain)(parameters, *args, **kwargs)

    return choose


@modelled_on("https://github.com/pytorch/pytorch/pull/115710")
@caught("precision.overflow_on_one_rank", "first-fp32-full-resident", "wrong state after 0 steps")
def overflow_is_known_to_one_rank_only(patch):
    """The flag for a gradient that is not finite stays on the rank that holds the element."""
    unscale = torch._amp_foreach_non_finite_check_and_unscale_

    def locally(grads, *more):
        unscale([g.to_local() if isinstance(g, DTensor) else g for g in grads], *more)

    patch.replace(torch, "_amp_foreach_non_finite_check_and_unscale_", locally)
