"""Faults in clipping."""

import math

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_sharded_data_parallel as module

CLIP = "clip_grad_norm_"


@caught_by("clip.norm_and_result", "l1-full", "wrong gradient norm")
@caught_by("clip.not_finite", "inf", "although a gradient is infinite")
def each_rank_clips_by_its_own_shards(patch):
    """The norm is not reduced over the ranks."""

    @patch.around(FSDP, CLIP)
    def _(original, root, limit, norm):
        return torch.nn.utils.clip_grad_norm_(root.parameters(), limit, norm)


@caught_by("clip.norm_and_result", "inf-grad-op", "wrong gradients.*1 of")
@caught_by("clip.options", "l2-fp32-offload", "wrong gradients.*1 of")
def one_element_is_not_clipped(patch):
    """The last rank leaves the first element of its last shard as it was."""

    @patch.around(FSDP, CLIP)
    def _(original, root, *args):
        grad = list(root.parameters())[-1].grad
        first = grad[0].clone()
        norm = original(root, *args)
        if on_last_rank():
            grad[0] = first
        return norm


@caught_by("clip.below_limit", "l2", "clipping changed the gradients")
def small_gradients_shrink_a_little(patch):
    """The factor is limit / (limit + epsilon), and never exactly 1."""

    @patch.after(FSDP, CLIP)
    def _(root, limit, norm):
        for weight in root.parameters():
            weight.grad.mul_(1 - 2**-22)


@caught_by("clip.missing_gradients", "l2", "wrong gradient norm")
def frozen_weights_count(patch):
    """A parameter without a gradient adds its own value to the norm."""

    @patch.around(FSDP, CLIP)
    def _(original, root, *args):
        frozen = [weight for weight in root.parameters() if weight.grad is None]
        for weight in frozen:
            weight.grad = 0.01 * weight.detach()
        norm = original(root, *args)
        for weight in frozen:
            weight.grad = None
        return norm


@caught_by("hybrid.clip", "l1", "wrong gradient norm.*exactly 2×")
def replicas_count_again(patch):
    """The norm is summed over the whole world."""

    @patch.around(module, "_get_grad_norm")
    def _(original, parameters, norm, *args):
        return original(parameters, norm, *args) * (dist.get_world_size() / 2) ** (1 / norm)


@modelled_on("https://github.com/pytorch/pytorch/pull/88955")
@caught_by("clip.norm_and_result", "l1-no-shard", "wrong gradient norm.*exactly 2×")
def unsharded_gradients_count_on_every_rank(patch):
    """Without sharding, the ranks' equal norms are still added up."""

    @patch.around(FSDP, CLIP)
    def _(original, root, limit, norm):
        copies = 1 if root._handle.uses_sharded_strategy else root.world_size ** (1 / norm)
        return original(root, limit / copies, norm) * copies


@modelled_on("https://github.com/meta-pytorch/torchrec/pull/3199")
@caught_by("clip.norm_and_result", "inf-full", "wrong gradient norm")
def the_infinity_norm_is_always_one(patch):
    """The largest element is raised to the power of one over infinity."""

    @patch.around(module, "_get_grad_norm")
    def _(original, parameters, norm, *args):
        found = original(parameters, norm, *args)
        return found ** (1 / norm) if norm == math.inf else found
