"""Every call into torch that differs by device.

The CUDA branches follow torch's source and documentation, and are untested on a GPU.
"""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore, Store

from fsdp_conformance import simulator
from fsdp_conformance.harness.target import SIM, SIM_DEVICES, Machine, Target, TargetError

RaceCheck = simulator.RaceCheck

_NEVER = timedelta(days=1)
"""The harness keeps the deadline, so that no backend's timeout hides the real cause."""
_CYCLES_A_PRODUCT = 200_000
"""Roughly, for two matrices of 1024 rows. A planted race shows whether that is enough."""

MISSING_OPERATORS = {
    ("gloo", "cuda"): frozenset(
        {
            *("allgather_coalesced_", "allgather_into_tensor_coalesced_", "allreduce_coalesced_"),
            *("alltoall_", "send", "recv_", "recv_any_source_"),
        }
    )
}
"""The `c10d::` operators for which a backend refuses a device's tensors, or crashes on them."""


def survey() -> Machine:
    """Ask torch about the hardware. This spoils the process for forking."""
    common: dict[str, Any] = {
        "backends": [name for name in dist.Backend.backend_list if _has_backend(name)],
        "vendor_backend": vendor_backend(),
    }
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return Machine(**common)
    kind = accelerator.type
    indices = range(torch.accelerator.device_count())
    names, model = [f"{kind}-{index}" for index in indices], kind
    if kind == "cuda":
        cards = [torch.cuda.get_device_properties(index) for index in indices]
        names, model = _card_names(cards), cards[0].name
    return Machine(kind, names, model, dist.Backend.default_device_backend_map.get(kind), **common)


def _card_names(cards: Sequence[Any]) -> list[str]:
    names = [f"cuda-{card.uuid}" for card in cards]
    if len(set(names)) == len(names):
        return names
    # Some releases of ROCm give every card one UUID, which then tells no machines apart either.
    buses = [getattr(card, "pci_bus_id", index) for index, card in enumerate(cards)]
    return [
        f"cuda-{socket.gethostname()}-{bus}-{buses[:index].count(bus)}"
        for index, bus in enumerate(buses)
    ]


def vendor_backend() -> str | None:
    name = torch._C._get_privateuse1_backend_name()
    return None if name == "privateuseone" else name


def _has_backend(name: str) -> bool:
    return name not in ("undefined", "fake") and dist.is_backend_available(name)


def build_simulator(progress: Callable[[str], None]) -> str:
    try:
        return str(simulator.build(progress))
    except simulator.BuildError as error:
        raise TargetError(str(error)) from error


def find_compiler() -> list[str]:
    try:
        return simulator.find_compiler()
    except simulator.BuildError as error:
        raise TargetError(str(error)) from error


def driver_is_open() -> bool:
    """Whether this process has started the GPU's driver, which a forked child cannot use."""
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            # NVML, which is safe, opens the other nvidia nodes; only CUDA opens this one.
            if os.readlink(entry).startswith(("/dev/nvidia-uvm", "/dev/kfd")):
                return True
    return False


def in_bad_fork(target: Target) -> bool:
    """Whether torch would refuse the device in this forked process."""
    return bool(getattr(getattr(torch, target.device, None), "_is_in_bad_fork", bool)())


def _install_simulator(target: Target, ranks: int) -> None:
    count = len(target.devices) or max(ranks, SIM_DEVICES)
    simulator.install(Path(target.library), count, caching_allocator=target.caching_allocator)


def point_cuda_at_sim(target: Target, most_ranks: int) -> None:
    """The simulator starts no thread and holds no driver, so the process can still fork."""
    _install_simulator(target, most_ranks)
    simulator.stand_in_for_cuda()


def file_store(path: str, size: int) -> Store:
    return FileStore(path, size)


def join(target: Target, index: int, rank: int, size: int, store: Store) -> torch.device:
    """Bind this process to its device, and join the default process group."""
    backend, device = target.backend, torch.device("cpu")
    if target.device == SIM and vendor_backend() != SIM:
        _install_simulator(target, size)
    if target.device != "cpu":
        device = torch.device(target.device, index)
        torch.accelerator.set_device_index(index)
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


def seed(device: torch.device, value: int) -> None:
    """Seed the CPU and this rank's device; `torch.manual_seed` visits every kind of device."""
    torch.default_generator.manual_seed(value)
    if device.type != "cpu":
        torch.get_device_module(device.type).manual_seed_all(value)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def current_stream(device: torch.device) -> torch.Stream | None:
    return None if device.type == "cpu" else torch.accelerator.current_stream(device)


def restore(device: torch.device, stream: torch.Stream | None) -> None:
    """Go back to this rank's device and first stream, with TF32 off."""
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    if stream is not None:
        torch.accelerator.set_device_index(device)
        torch.accelerator.set_stream(stream)


def allocated(device: torch.device) -> tuple[int, int]:
    """The bytes in live tensors, and their peak. The host keeps this count, so nothing waits."""
    module = torch.get_device_module(device.type)
    return module.memory_allocated(device), module.max_memory_allocated(device)


def release_memory(device: torch.device) -> int:
    """Drop the device's caches and its peak, and return the bytes that are still allocated."""
    if device.type == "cpu":
        return 0
    if device.type == "cuda":
        torch._C._cuda_clearCublasWorkspaces()
    torch.get_device_module(device.type).empty_cache()
    reset_peak(device)
    return allocated(device)[0]


def reset_peak(device: torch.device) -> None:
    # The memory calls of `torch.accelerator` fail an assertion on some vendors' allocators.
    torch.get_device_module(device.type).reset_peak_memory_stats(device)


def rounds_allocations(device: torch.device) -> bool:
    """Whether the allocator may count more bytes for a tensor than it has."""
    return device.type != "cpu" and (device.type != SIM or simulator.has_caching_allocator())


def why_unusable(device: torch.device) -> str:
    """Why this process cannot allocate there: in exclusive-process mode a GPU serves only one."""
    try:
        torch.empty(1, device=device)
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return ""


def race_checker(device: torch.device) -> AbstractContextManager[simulator.RaceCheck] | None:
    """The simulator's checker. A real device has none."""
    return simulator.check_races() if device.type == SIM else None


def keep_busy(device: torch.device, cycles: int = 50_000_000) -> None:
    """Delay the current stream. On `sim` and the CPU work ends before its call returns."""
    if device.type == "cpu":
        return
    if sleep := getattr(torch.get_device_module(device.type), "_sleep", None):
        sleep(cycles)
        return
    square, product = torch.zeros(2, 1024, 1024, device=device)
    for _ in range(max(1, cycles // _CYCLES_A_PRODUCT)):
        torch.mm(square, square, out=product)
