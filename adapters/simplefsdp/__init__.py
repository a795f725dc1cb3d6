"""torchtitan's SimpleFSDP: each read of a parameter gathers it, and a compiler does the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.experiments.graph_trainer import simple_fsdp

from fsdp_conformance.adapters._dtensors import whole
from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.simplefsdp import compiling, older_torch, tracing
from fsdp_conformance.harness import (
    Adapter,
    Capability,
    Loop,
    Precision,
    Recipe,
    ShardedModule,
    Situation,
    Wording,
)


class SimpleFsdpSharded(ShardedModule):
    def __init__(self, module: nn.Module, recipe: Recipe) -> None:
        super().__init__(module, recipe)
        self._compiled = compiling.compiled(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def full_state(self) -> dict[str, Tensor]:
        return whole(self.module.state_dict())

    def full_grads(self) -> dict[str, Tensor]:
        return whole({name: weight.grad for name, weight in self.optimized.items()})


class SimpleFsdpAdapter(Adapter):
    name = "simplefsdp"
    version = version("torchtitan")
    deviations = Path(__file__).with_name("deviations.toml")
    gradient_reduction = "sum"
    wording: Mapping[Situation, Wording] = {
        Situation.UNSUITED_OPTIMIZER: Wording(NotImplementedError, "not have a sharding strategy")
    }
    capabilities = frozenset(
        {
            *(Capability.ONLY_COMPILED, Capability.HYBRID, Capability.PARTLY_FROZEN),
            *(Capability.UNIT_PARAMETER_GROUPS, Capability.PARAMETER_GROUPS),
            *(Capability.MIXED_PRECISION, Capability.REDUCE_DTYPE),
            Capability.FIT,
        }
    )

    def shims(self, device_type: str) -> Sequence[str]:
        return [
            "units are ignored, since the library gathers each parameter by itself",
            "without a reduction dtype the library is given the parameters', not the masters'",
            *compiling.SHIMS,
            *tracing.SHIMS,
            *older_torch.SHIMS,
        ]

    def reset_library(self) -> None:
        """It keeps each class that it has made for a module, and with it the mesh."""
        for name in [name for name in vars(simple_fsdp) if name.startswith("SimpleFSDP")]:
            delattr(simple_fsdp, name)

    def shard(self, recipe: Recipe) -> SimpleFsdpSharded:
        if recipe.options.replicas:
            mesh, mode = hybrid_mesh(recipe), "hybrid_shard"
        else:
            mesh, mode = DeviceMesh.from_group(recipe.group, recipe.device.type), "fully_shard"
        precision = recipe.options.precision or Precision()
        policy = simple_fsdp.MixedPrecisionPolicy(
            precision.param, precision.reduce or precision.param
        )
        model = simple_fsdp.data_parallel(recipe.model(), mesh, mode, policy)
        return SimpleFsdpSharded(model.to(recipe.device), recipe)

    def fit(self, recipe: Recipe, loop: Loop) -> dict[str, Tensor]:
        sharded = self.shard(recipe)
        tracing.train(sharded.module, sharded.optimizer, loop)
        return sharded.full_state()
