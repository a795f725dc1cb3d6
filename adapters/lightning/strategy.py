"""What Fabric's and the Trainer's `FSDPStrategy` are told alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.utilities.rank_zero import rank_zero_only
from torch import nn
from torch.distributed.fsdp import MixedPrecision
from torch.distributed.fsdp.wrap import CustomPolicy

from fsdp_conformance.adapters._meshes import hybrid_mesh
from fsdp_conformance.adapters.torch_like import STRATEGIES, wrap_policy
from fsdp_conformance.harness import Capability, ClassPolicy, NotRun, Precision, Recipe, Refused

CHECKPOINT = "last.ckpt"
"""A file if it is whole, and a folder if it is sharded."""
CAPABILITIES = (
    *(Capability.CLASS_POLICY, Capability.SIZE_POLICY, Capability.OWN_POLICIES),
    *(Capability.SHARD_GRAD_OP, Capability.NO_SHARD, Capability.HYBRID, Capability.CPU_OFFLOAD),
    *(Capability.MIXED_PRECISION, Capability.REDUCE_DTYPE, Capability.BUFFER_DTYPE),
    *(Capability.TRUE_PRECISION, Capability.LOSS_SCALING, Capability.ACTIVATION_CHECKPOINTING),
    *(Capability.SHARDED_CHECKPOINT, Capability.WHOLE_CHECKPOINT, Capability.FIT),
)
_BITS = {torch.float16: "16", torch.bfloat16: "bf16"}
BUNDLES = tuple(Precision(dtype, dtype, dtype) for dtype in _BITS)
_RANK_AS_IMPORTED = rank_zero_only.rank


def shims(device_type: str) -> Sequence[str]:
    return [
        "the cluster environment reports the ranks that are already running",
        "dtypes other than those of `precision` are given as the strategy's mixed_precision",
        "under 16-mixed the scaler is dropped, or built again with the first scale of the case",
        *["CUDAAccelerator's check of the device type is left out"] * (device_type == "sim"),
    ]


def reset() -> None:
    rank_zero_only.rank = _RANK_AS_IMPORTED


class _RunningRanks(LightningEnvironment):  # type: ignore[misc]
    """As under torchrun, and with all ranks counted as one node's."""

    creates_processes_externally = True

    def local_rank(self) -> int:
        return dist.get_rank()

    def teardown(self) -> None:
        """The environment's variables are not its own."""


class AnyDevice:
    """Mix it into a CUDAAccelerator. The rank is on its device already."""

    def setup_device(self, device: torch.device) -> None:
        pass


def arguments(model: nn.Module, recipe: Recipe) -> dict[str, Any]:
    """Collective."""
    if recipe.device.type not in ("cuda", "sim"):
        raise NotRun("Lightning offers FSDP only on CUDA")
    options, policy = recipe.options, _policy(model, recipe)
    asked = options.precision
    dtypes = asked and asked not in BUNDLES and (asked.param, asked.reduce, asked.buffer)
    return {
        "cluster_environment": _RunningRanks(),
        "parallel_devices": [recipe.device] * recipe.group.size(),
        "auto_wrap_policy": policy,
        "activation_checkpointing_policy": policy if options.activation_checkpointing else None,
        "sharding_strategy": STRATEGIES.get(
            (options.strategy, bool(options.replicas)), "FULL_SHARD"
        ),
        "device_mesh": hybrid_mesh(recipe) if options.replicas else None,
        "cpu_offload": options.cpu_offload,
        "mixed_precision": MixedPrecision(*dtypes) if dtypes else None,
        "state_dict_type": "full" if recipe.whole_checkpoint else "sharded",
    }


def _policy(model: nn.Module, recipe: Recipe) -> Any:
    if isinstance(recipe.units, ClassPolicy):
        return set(recipe.units.classes)
    if not isinstance(recipe.units, tuple):
        return wrap_policy(recipe.units)
    listed = {id(model.get_submodule(path)) for path in recipe.units}
    return CustomPolicy(lambda module: id(module) in listed) if listed else None


def precision(recipe: Recipe) -> str:
    """The argument of that name."""
    options = recipe.options
    mixed = options.precision.param if options.precision else None
    if options.loss_scale and mixed != torch.float16:
        raise Refused("Lightning scales the loss only under 16-mixed")
    if options.true_precision:
        return f"{_BITS[options.true_precision]}-true"
    return f"{_BITS[mixed]}-mixed" if mixed in _BITS else "32-true"


def set_scaler(plugin: Any, recipe: Recipe) -> None:
    """`FSDPPrecision` takes a scaler as an argument, and then raises."""
    if plugin.scaler:
        scale = recipe.options.loss_scale
        plugin.scaler = type(plugin.scaler)(recipe.device.type, scale) if scale else None
