"""Faults in hybrid sharding."""

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FSDPModule, _init_utils, _runtime_utils

from fsdp_conformance.adapters.torch_like import TorchLikeSharded

FSDP2 = "torch-fsdp2"


@caught_by("hybrid.two_by_two", "full-bf16", "wrong gradients.*exactly 2×")
def the_mean_is_over_one_replica(patch):
    """Gradients are summed over all ranks, and divided by the size of the sharding group."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        if replicas := getattr(state, "_inter_node_pg", None):
            grad.mul_(replicas.size())


@caught_by("hybrid.one_replica", "grad-op", "wrong gradients.*exactly 0.5×")
def two_replicas_are_assumed(patch):
    """Gradients are divided as if there were always two replicas."""

    @patch.before(_runtime_utils, "_accumulate_sharded_grad")
    def _(state, handle, grad):
        if replicas := getattr(state, "_inter_node_pg", None):
            grad.mul_(replicas.size() / 2)


@caught_by("hybrid.layout", "", "the replicas' shards of")
def replicas_drift_by_a_rounding(patch):
    """The last rank's weights move by one unit in the last place after each step."""

    @patch.after(TorchLikeSharded, "step")
    def _(sharded):
        if on_last_rank():
            first = next(sharded.module.parameters()).detach()[:1]
            first.copy_(torch.nextafter(first, first + 1))


@caught_by("hybrid.no_replica_sync", "fp32", "wrong gradients", impl=FSDP2)
def postponed_gradients_are_dropped(patch):
    """What awaited the all-reduce is forgotten when it is switched on again."""

    @patch.after(FSDPModule, "set_requires_all_reduce")
    def _(root, on):
        for module in root.modules():
            if on and isinstance(module, FSDPModule):
                module._get_fsdp_state()._fsdp_param_group._partial_reduce_output = None


@caught_by("hybrid.sync", "", "wrong state after 0 steps")
def sync_stays_within_a_replica(patch):
    """Each replica starts from its own first rank."""

    @patch.around(_init_utils, "_sync_module_params_and_buffers")
    def _(original, module, parameters, group):
        if dist.get_process_group_ranks(group) in ([0, 1], [2, 3]):
            original(module, parameters, group)


@caught_by("hybrid.checkpoint", "", "wrong state after loading")
def only_the_first_replica_loads(patch):
    """The other replicas keep the weights that they had."""

    @patch.around(TorchLikeSharded, "load_shards")
    def _(original, sharded, *args, **kwargs):
        before = [weight.detach().clone() for weight in sharded.module.parameters()]
        original(sharded, *args, **kwargs)
        if dist.get_rank() >= 2:
            for weight, old in zip(sharded.module.parameters(), before, strict=True):
                weight.detach().copy_(old)


@modelled_on("https://github.com/pytorch/pytorch/pull/178569")
@caught_by("hybrid.sync", "", "wrong state after 0 steps: offset")
def buffers_are_synced_in_one_direction(patch):
    """The first of two broadcasts marks the buffers as done, and the second passes them over."""
    seen = set()

    @patch.before(_init_utils, "_sync_module_params_and_buffers")
    def _(module, parameters, group):
        for buffer in module.buffers() if module in seen else ():
            setattr(buffer, _init_utils.FSDP_SYNCED, True)
        seen.add(module)
