"""An adapter for Megatron-FSDP's experimental API, `megatron_fsdp.experimental`.

With the package megatron-fsdp installed, run it from the repository's root:

    fsdp-conformance run --fsdp-impl=examples/megatron_experimental.py:ExperimentalAdapter
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType

import megatron_fsdp
import torch
import torch.distributed as dist
from megatron_fsdp import experimental as mfsdp
from megatron_fsdp.mixed_precision import MixedPrecisionPolicy
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor

from fsdp_conformance.harness import (
    Adapter,
    AdapterSettings,
    Capability,
    Recipe,
    ShardedModule,
    Situation,
    Wording,
)


def whole(shard: Tensor) -> Tensor:
    """Join the ranks' rows on the CPU. `full_tensor` expects even cuts, and these are not."""
    assert isinstance(shard, DTensor)
    group = shard.device_mesh.get_group(shard.device_mesh.ndim - 1)
    parts = [torch.empty(0)] * group.size()
    dist.all_gather_object(parts, shard.detach().to_local().cpu().clone(), group=group)
    return torch.cat(parts)


def layout(recipe: Recipe) -> tuple[DeviceMesh, mfsdp.Placements]:
    """Shard over the mesh's last dimension. The replicas, if any, lie along its first."""
    flat = [mfsdp.Flat()]
    if recipe.options.replicas is None:
        mesh = DeviceMesh.from_group(recipe.group, recipe.device.type)
        return mesh, mfsdp.Placements([0], parameter=flat, gradient=flat, optimizer=flat)
    ranks = torch.tensor(dist.get_process_group_ranks(recipe.group))
    mesh = DeviceMesh(recipe.device.type, ranks.view(recipe.options.replicas, -1))
    weights = [mfsdp.Replicate(), *flat]
    gradients = [mfsdp.Partial(dist.ReduceOp.AVG), *flat]
    return mesh, mfsdp.Placements([0, 1], parameter=weights, gradient=gradients, optimizer=weights)


class ExperimentalSharded(ShardedModule):
    def __init__(self, module: nn.Module, recipe: Recipe, originals: list[nn.Parameter]) -> None:
        super().__init__(module, recipe)
        mfsdp.fully_shard_optimizer(self.optimizer)
        self.originals = originals
        # Kept from the start, since a unit that is gathered shows other parameters.
        self.shards = dict(module.named_parameters(remove_duplicate=False))

    def full_state(self) -> dict[str, Tensor]:
        return {
            name: whole(self.shards[name]) if name in self.shards else value.cpu().clone()
            for name, value in self.module.state_dict().items()
        }

    def full_grads(self) -> dict[str, Tensor]:
        # The optimizer's hook casts each gradient to its weight's dtype in the same way.
        held = self.shards.items()
        return {name: whole(p.grad).to(p.dtype) for name, p in held if p.grad is not None}

    def no_replica_sync(self) -> AbstractContextManager[object]:
        return mfsdp.microbatch(self.module, is_last=False)

    def close(self) -> None:
        # The library's gradient hooks hold the model in a cycle that is never collected.
        for parameter in self.originals:
            if parameter._post_accumulate_grad_hooks:
                parameter._post_accumulate_grad_hooks.clear()


@dataclass(frozen=True)
class ExperimentalSettings(AdapterSettings):
    fp32_gradients: bool = False  # Accumulate the reduced gradients in fp32.


class ExperimentalAdapter(Adapter):
    name = "megatron-experimental"
    version = megatron_fsdp.__version__
    settings: ExperimentalSettings = ExperimentalSettings()
    cuda_on_sim = True
    wording = MappingProxyType({Situation.TIED_ACROSS_UNITS: Wording(ValueError, "already owned")})
    capabilities = frozenset(
        {
            Capability.MIXED_PRECISION,
            Capability.LOW_PRECISION_MASTERS,
            Capability.HYBRID,
            Capability.NO_REPLICA_SYNC,
            Capability.PARTLY_FROZEN,
            Capability.UNIT_PARAMETER_GROUPS,
            Capability.PARAMETER_GROUPS,
            Capability.FREES_ROOT,
            Capability.GRADIENT_BUFFER,
        }
    )

    def shims(self, device_type: str) -> list[str]:
        return [
            "main_params_dtype is the plain model's dtype, where it has only one",
            "for mixed precision the parameters are cast before they are sharded",
            "the library's gradient hooks are removed once a case is over",
        ]

    def shard(self, recipe: Recipe) -> ExperimentalSharded:
        model = recipe.model().to(recipe.device)
        originals = list(model.parameters())
        dtypes = {parameter.dtype for parameter in originals}
        policy = MixedPrecisionPolicy(
            main_params_dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
            main_grads_dtype=torch.float32 if self.settings.fp32_gradients else None,
        )
        precision = recipe.options.precision
        if precision and precision.param:
            # The library computes in the dtype that it finds, and has no option for another.
            for parameter in originals:
                if parameter.is_floating_point():
                    parameter.data = parameter.data.to(precision.param)
        mesh, placements = layout(recipe)
        for path in [*recipe.unit_paths(), ""]:
            mfsdp.fully_shard(model.get_submodule(path), mesh, placements, policy)
        return ExperimentalSharded(model, recipe, originals)
