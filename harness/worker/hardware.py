"""Survey the machine, and bring a rank onto its device and into its process groups."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from fsdp_conformance.harness.devices import registry, sim
from fsdp_conformance.harness.devices.base import Device
from fsdp_conformance.harness.devices.registry import DeviceClass, DeviceError
from fsdp_conformance.harness.protocol.target import CPU, SIM, SIM_DEVICES, Target, TargetError
from fsdp_conformance.harness.worker.choosing import Machine

_NEVER = timedelta(days=1)
"""The harness keeps the deadline, so that no backend's timeout hides the real cause."""


def survey(asked: str = "auto") -> Machine:
    """Ask the plug-ins that `--fsdp-device` may mean, and else torch. No fork works afterwards."""
    plugins = registry.plugins()
    machine = Machine(backends=_backends(), vendor_backend=vendor_backend(), plugins=list(plugins))
    if asked not in plugins and (own := torch.accelerator.current_accelerator(True)):
        inventory = registry.built_in(own.type)(0).inventory()
        machine = replace(machine, accelerator=own.type, inventory=inventory)
    for name, source in plugins.items():
        if asked in ("auto", name) and (found := _ask_plugin(machine, name, source)):
            return found
    return machine


def _ask_plugin(machine: Machine, name: str, source: str) -> Machine | None:
    device = registry.load_plugin(source)(0)
    try:
        inventory = device.inventory()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise DeviceError(
            f"the device plug-in {source} failed to list its devices: {problem}"
        ) from error
    if not inventory.names:
        return None
    return replace(
        machine,
        accelerator=name,
        inventory=inventory,
        backends=_backends(),
        plugin=source,
        is_accelerator=device.is_accelerator,
    )


def vendor_backend() -> str | None:
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def _backends() -> list[str]:
    names = (name for name in dist.Backend.backend_list if name not in ("undefined", "fake"))
    return list(filter(dist.is_backend_available, names))


def device_class(target: Target) -> DeviceClass:
    return (
        registry.load_plugin(target.plugin) if target.plugin else registry.built_in(target.device)
    )


def can_fork(target: Target) -> bool:
    # `sim` is installed after the fork. Like the CPU, it minds only a driver that is open.
    return device_class(target if target.is_real else replace(target, device=CPU))(0).can_fork()


def build_simulator(progress: Callable[[str], None]) -> str:
    try:
        return str(sim.build(progress))
    except sim.BuildError as error:
        raise TargetError(str(error)) from error


def _install_simulator(target: Target, ranks: int) -> None:
    count = len(target.devices) or max(ranks, SIM_DEVICES)
    sim.install(Path(target.library), count, caching_allocator=target.caching_allocator)


def point_cuda_at_sim(target: Target, most_ranks: int) -> None:
    """The simulator starts no thread and holds no driver, so the process can still fork."""
    _install_simulator(target, most_ranks)
    sim.stand_in_for_cuda()


def join(target: Target, index: int, rank: int, size: int, store: Store) -> Device:
    """Bind this process to its device, and join the default process group."""
    if target.device == SIM and vendor_backend() != SIM:
        _install_simulator(target, size)
    device = registry.bind(device_class(target), index)
    backend = target.backend
    if target.cpu_backend:
        backend = f"{device.torch_device.type}:{backend},cpu:gloo"
    # No `device_id`. With it, ranks outside a new group wait for an NCCL split, which the members
    # of a gloo group never join.
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_NEVER)
    return device


def side_group() -> dist.ProcessGroup:
    """A group for the harness's CPU tensors, which NCCL would refuse."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=_NEVER)
    # gloo's socket threads spin on a lock, for a whole time slice if they have preempted its
    # holder. A batch thread preempts nobody, which matters when threads outnumber cores.
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):
            if "tcp_loop" in (thread / "comm").read_text():
                os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
    return group
