"""Find the class of a device: a vendor's by its entry point, or a built-in one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

import torch

from fsdp_conformance.harness.devices.base import Device
from fsdp_conformance.harness.devices.cpu import CpuDevice
from fsdp_conformance.harness.devices.cuda import CudaDevice
from fsdp_conformance.harness.devices.generic import GenericDevice
from fsdp_conformance.harness.devices.sim import SimDevice

ENTRY_POINTS = "fsdp_conformance.devices"

DeviceClass = Callable[[int], Device]

_MEMBERS = [name for name in (*Device.__annotations__, *vars(Device)) if not name.startswith("_")]
_bound: dict[str, DeviceClass] = {}


class DeviceError(Exception):
    """A plug-in cannot be used; the message says why."""


def plugins() -> dict[str, str]:
    """The `module:Class` of each installed plug-in, by name. None is imported."""
    found = {entry.name.lower(): entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if taken := sorted(found.keys() & {"auto", CpuDevice.type, SimDevice.type}):
        raise DeviceError(f"the device plug-in {found[taken[0]]} may not be named {taken[0]!r}")
    return dict(sorted(found.items()))


def load_plugin(source: str) -> DeviceClass:
    try:
        found: DeviceClass = EntryPoint("", source, ENTRY_POINTS).load()
        device = found(0)
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise DeviceError(f"the device plug-in {source} failed to load: {problem}") from error
    if missing := [name for name in _MEMBERS if not _implements(device, name)]:
        raise DeviceError(
            f"the device plug-in {source} lacks {', '.join(missing)}; "
            "fsdp_conformance.harness.GenericDevice has defaults"
        )
    return found


def _implements(device: object, name: str) -> bool:
    """A subclass of the protocol inherits its empty methods, which do not count."""
    inherited = name in vars(Device) and getattr(type(device), name, None) is vars(Device)[name]
    return hasattr(device, name) and not inherited


@functools.cache
def built_in(device_type: str) -> DeviceClass:
    known = {each.type: each for each in (CpuDevice, CudaDevice, SimDevice)}
    return known.get(device_type) or type("GenericDevice", (GenericDevice,), {"type": device_type})


def bind(kind: DeviceClass, index: int) -> Device:
    """Make a device this process's own. From now on its class serves all of its type."""
    device = kind(index)
    device.bind()
    _bound[device.torch_device.type] = kind
    return device


def device_for(device: torch.device) -> Device:
    index: int | None = device.index
    if index is None:
        index = 0 if device.type == CpuDevice.type else torch.accelerator.current_device_index()
    return (_bound.get(device.type) or built_in(device.type))(index)


def seed_all(device: Device, value: int) -> None:
    """Seed the CPU and this device; `torch.manual_seed` visits every kind of device."""
    torch.default_generator.manual_seed(value)
    device.seed(value)
