"""accelerate's singletons, and its view of a rank that the harness has started."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.state import AcceleratorState, GradientState, PartialState

from fsdp_conformance.harness import NotRun

_AS_IMPORTED = {
    kind: kind._shared_state for kind in (PartialState, AcceleratorState, GradientState)
}


def shims(device_type: str) -> Sequence[str]:
    on_sim = ["accelerate takes sim for a GPU, since it has a fixed list of device types"]
    return [
        "each model gets an Accelerator with fresh singletons",
        *on_sim * (device_type == "sim"),
    ]


def reset() -> None:
    for kind, state in _AS_IMPORTED.items():
        kind._shared_state = state


def begin(device: torch.device) -> None:
    """Before a model's plugin and Accelerator are made. Earlier ones keep their state."""
    if device.type == "cpu":
        raise NotRun("accelerate offers FSDP only on accelerators")
    for kind in _AS_IMPORTED:
        kind._shared_state = {}
    with ExitStack() as patches:
        if device.type == "sim":
            found = (dist.get_backend(), DistributedType.MULTI_GPU)
            patches.enter_context(
                mock.patch.object(PartialState, "_prepare_backend", return_value=found)
            )
        PartialState()


def accelerator(**arguments: Any) -> Any:
    made = Accelerator(**arguments)
    if made.distributed_type != DistributedType.FSDP:
        raise NotRun(f"accelerate offers no FSDP on {made.device.type}")
    return made
