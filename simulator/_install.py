"""Registers the simulator with torch, in the calling process and for good."""

from pathlib import Path

import torch

from . import _device_module
from ._collectives import register_backend

_MAX_DEVICES = 64  # kMaxDevices in csrc/device.h
_UNCLAIMED = "privateuseone"


def install(library: Path, device_count: int) -> None:
    """Register the device type ``sim``, the module ``torch.sim`` and the collective backend.

    `library` is what `build` returned. Call this before the process's first backward pass,
    which is when autograd counts the devices.
    """
    if not 1 <= device_count <= _MAX_DEVICES:
        raise ValueError(f"device_count must be from 1 to {_MAX_DEVICES}, not {device_count}")
    owner = torch._C._get_privateuse1_backend_name()
    if owner != _UNCLAIMED or hasattr(torch, _UNCLAIMED):
        raise RuntimeError(
            "cannot install the simulated accelerator: a process has one PrivateUse1 backend, "
            f"and this one already has {owner!r}"
        )

    torch.ops.load_library(str(library))
    torch.utils.rename_privateuse1_backend("sim")
    torch.ops.fsdp_sim.install(device_count)
    torch._register_device_module("sim", _device_module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    torch.get_device_module.cache_clear()
    register_backend()
    _print_freed_tensors()


def _print_freed_tensors() -> None:
    """Make `repr` say that a tensor's storage is freed; reading the values would raise."""
    format_values = torch._tensor_str._tensor_str

    def format_unless_freed(self: torch.Tensor, indent: int) -> str:
        if self.device.type == "sim" and self.numel() and not self.untyped_storage().nbytes():
            return f"<freed storage>, size={tuple(self.shape)}"
        return str(format_values(self, indent))

    torch._tensor_str._tensor_str = format_unless_freed  # type: ignore[assignment]
