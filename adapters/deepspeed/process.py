"""What DeepSpeed keeps for the whole process: its accelerator, its groups and a patch of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator, set_accelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.accelerator.cuda_accelerator import CUDA_Accelerator
from deepspeed.utils import groups
from torch import Tensor
from torch.nn import functional

Linear = Callable[..., Tensor]

# The first engine imports these, and with them torch's compiler. That would cost each fresh rank
# seconds, so it happens here, before the ranks are forked.
for _late in (
    "runtime.zero.muon.muon_optimizer",
    "runtime.superoffload.superoffload_stage3",
    "runtime.quantization.config",
    "module_inject.auto_ep_config",
    "module_inject.auto_ep_layer",
):
    import_module(f"deepspeed.{_late}")

_DEVICE_SHIMS = {
    "sim": ["the library's CUDA accelerator is subclassed, to know sim tensors as its own"],
    "cpu": ["no compiled op counts as available, since building the optional one takes minutes"],
}


def shims(device_type: str) -> list[str]:
    return [
        "the library's replacement of torch.nn.functional.linear is in place only during its own "
        "calls, so that the reference never computes with it",
        *_DEVICE_SHIMS.get(device_type, ()),
    ]


class _SimAccelerator(CUDA_Accelerator):  # type: ignore[misc]
    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == "sim"


@dataclass(frozen=True)
class _DataParallelOnly:
    """The `mpu` through which an engine takes a process group. Nothing is model-parallel."""

    group: dist.ProcessGroup

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self.group

    def get_data_parallel_world_size(self) -> int:
        return self.group.size()

    def get_data_parallel_rank(self) -> int:
        return self.group.rank()

    def get_model_parallel_group(self) -> None:
        return None

    def get_model_parallel_world_size(self) -> int:
        return 1

    def get_model_parallel_rank(self) -> int:
        return 0


def join(device: torch.device, group: dist.ProcessGroup) -> _DataParallelOnly | None:
    """Ready the library for a new engine, and return that engine's `mpu`."""
    if device.type == "sim" and not isinstance(get_accelerator(), _SimAccelerator):
        set_accelerator(_SimAccelerator())
    elif device.type == "cpu":
        set_accelerator(CPU_Accelerator())
        deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(dist_backend=dist.get_backend(), auto_mpi_discovery=False)
    groups.mpu = None  # An engine without one would take that of the engine before it.
    return None if group is dist.group.WORLD else _DataParallelOnly(group)


def forget_groups() -> None:
    groups.mpu = groups._WORLD_GROUP = None


@contextmanager
def linear_as(linear: Linear) -> Iterator[None]:
    """Set torch's `linear` for a block, and afterwards put back the one from before."""
    before, functional.linear = functional.linear, linear
    try:
        yield
    finally:
        functional.linear = before
