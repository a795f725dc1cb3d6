"""CUDA and ROCm. This follows torch's source and documentation, and is untested on a GPU."""

from __future__ import annotations

import socket
from collections.abc import Set as AbstractSet

import torch

from fsdp_conformance.harness.devices.base import Inventory
from fsdp_conformance.harness.devices.generic import GenericDevice

MISSING_IN_GLOO = frozenset(
    {
        *("allgather_coalesced_", "allgather_into_tensor_coalesced_", "allreduce_coalesced_"),
        *("alltoall_", "send", "recv_", "recv_any_source_"),
    }
)


class CudaDevice(GenericDevice):
    type = "cuda"

    def inventory(self) -> Inventory:
        indices = range(torch.accelerator.device_count())
        cards = [torch.cuda.get_device_properties(index) for index in indices]
        names = [f"cuda-{card.uuid}" for card in cards]
        if len(set(names)) < len(names):  # Some releases of ROCm give every card one UUID.
            buses = [getattr(card, "pci_bus_id", index) for index, card in enumerate(cards)]
            names = [
                f"cuda-{socket.gethostname()}-{bus}-{buses[:index].count(bus)}"
                for index, bus in enumerate(buses)
            ]
        model = cards[0].name if cards else ""
        return Inventory(names, model, "nccl", unique_names=True, works_with_gloo=True)

    def missing_operators(self, backend: str) -> AbstractSet[str]:
        return MISSING_IN_GLOO if backend == "gloo" else frozenset()

    def empty_cache(self) -> None:
        torch._C._cuda_clearCublasWorkspaces()
        super().empty_cache()
