"""Choose the device and the backend, and a device for each rank. Nothing here needs hardware."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

SIM = "sim"
SIM_BACKEND = "simccl"
SIM_DEVICES = 8
"""How many simulated devices there are, unless the world is larger."""
SHARE = "--fsdp-share-devices"

_SHARING_BACKENDS = ("nccl", SIM_BACKEND)
_GLOO_DEVICES = ("cpu", "cuda")
HIDE_ACCELERATORS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "ONEAPI_DEVICE_SELECTOR": "!*:gpu",
}
"""Parts of torch use any GPU that they can see, whatever device their tensors are on."""


class TargetError(Exception):
    """What was asked for cannot run on this machine; the message says why."""


@dataclass(frozen=True)
class Machine:
    """What torch reports, asked in a throwaway process."""

    accelerator: str | None = None
    """The type of the real accelerator, if any is visible."""
    devices: list[str] = field(default_factory=list)
    """A name for each visible device that is the same in every process: its UUID on CUDA."""
    model: str = ""
    default_backend: str | None = None
    backends: list[str] = field(default_factory=list)
    """The collective backends that this build of torch has."""
    vendor_backend: str | None = None
    """The device type that holds torch's one extension slot, which `sim` needs."""

    @property
    def can_share(self) -> bool:
        """Whether there is a GPU that ranks can share over NCCL."""
        return bool(self.devices) and self.default_backend == "nccl" and "nccl" in self.backends


@dataclass(frozen=True)
class Target:
    """Where the ranks run."""

    device: str
    backend: str
    reason: str
    devices: list[str] = field(default_factory=list)
    """The devices that pools compete for, by index. Empty if there is no limit."""
    model: str = ""
    library: str = ""
    """The built simulator."""
    poses_as_hosts: bool = False
    """NCCL refuses two ranks of one host on one device, so each may claim a host of its own."""
    caching_allocator: bool = False
    """`sim` counts bytes as CUDA's allocator would."""
    passes_over_gpu: bool = False
    """A real accelerator is visible, and the ranks will not run on it."""

    @property
    def is_real(self) -> bool:
        return self.device not in (SIM, "cpu")

    @property
    def shares_devices(self) -> bool:
        """Whether several ranks may use one device."""
        return self.backend == "gloo" or self.poses_as_hosts

    @property
    def sharing(self) -> str:
        """How they do, if they may."""
        if not (self.devices and self.shares_devices):
            return ""
        how = "gloo copies through the host's memory"
        if self.poses_as_hosts:
            how = f"each has its own NCCL_HOSTID, and {self.backend} goes over sockets"
        where = f"{_counted(len(self.devices), self.device)} where they outnumber the devices"
        return f"ranks share {where}: {how}"

    def rank_environment(self, rank: int, local_size: int, across_nodes: bool) -> dict[str, str]:
        """What a rank needs set before it joins. All nodes must use one transport."""
        if not (self.poses_as_hosts and (across_nodes or local_size > len(self.devices))):
            return {}
        return {
            "NCCL_HOSTID": f"fsdp-conformance-rank-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_IB_DISABLE": "1",
            # Or the NVLink fabric would join the hosts again.
            "NCCL_MNNVL_ENABLE": "0",
            "NCCL_NVLS_ENABLE": "0",
        }

    def devices_for(self, world_size: int) -> int:
        """How many devices a pool leases."""
        return min(world_size, len(self.devices))

    def shortage(self, world_size: int) -> str | None:
        """Why the hardware cannot run this many ranks, if it cannot."""
        if not self.devices or self.shares_devices or world_size <= len(self.devices):
            return None
        hint = f"; {SHARE} lets ranks share one" * (self.backend in _SHARING_BACKENDS)
        return (
            f"{world_size} ranks need {world_size} {self.device} devices, "
            f"and this machine shows {len(self.devices)}{hint}"
        )

    def pools(self, world_size: int, cores: int) -> int:
        """How many pools can run side by side."""
        return max(1, (len(self.devices) or cores) // world_size)


def _counted(count: int, kind: str | None) -> str:
    return f"{count} {kind} device{'s' * (count != 1)}"


def shared_shortage(targets: Sequence[Target], counts: Sequence[int]) -> str | None:
    """Why nodes that show the same devices cannot each lease some for their count of ranks."""
    for mine in targets if targets[0].device in ("cuda", SIM) else ():  # Others have no UUIDs.
        rivals = [n for n, each in enumerate(targets) if set(mine.devices) & set(each.devices)]
        shown = {name for n in rivals for name in targets[n].devices}
        if (needed := sum(targets[n].devices_for(counts[n]) for n in rivals)) > len(shown):
            return (
                f"nodes {', '.join(map(str, rivals))} show the same {mine.device} devices, "
                f"and need {needed} of the {len(shown)}"
            )
    return None


def place_ranks(leased: Sequence[int], world_size: int) -> list[int]:
    """Each rank's device index."""
    return [leased[rank % len(leased)] if leased else rank for rank in range(world_size)]


def choose(
    device: str,
    backend: str | None,
    machine: Machine,
    build_simulator: Callable[[], str],
    sim_devices: int | None = None,
    *,
    share: bool = False,
    caching_allocator: bool = False,
) -> Target:
    """Resolve `--fsdp-device` and `--fsdp-backend`. `build_simulator` raises `TargetError`."""

    def simulated(reason: str) -> Target:
        if machine.vendor_backend:
            raise TargetError(
                f"sim needs torch's extension slot, which '{machine.vendor_backend}' holds"
            )
        names = [f"sim-{index}" for index in range(sim_devices or 0)]
        return Target(SIM, SIM_BACKEND, reason, names, "simulated", build_simulator())

    def real(reason: str) -> Target:
        return Target(str(machine.accelerator), native, reason, machine.devices, machine.model)

    count = len(machine.devices)
    found = _counted(count, machine.accelerator)
    native = machine.default_backend or "gloo"
    can_share = machine.can_share and backend in (None, native)
    served = _serves(backend or native, machine.accelerator)
    if device == "auto" and served and count >= (1 if share and can_share else 2):
        target = real(f"auto: found {found}")
    elif device == "auto":
        why = f"auto: found only {found}" if count else "auto: found no accelerator"
        if count and not served:
            why = f"auto: found {found}, which {backend or native} does not serve"
        elif count and machine.can_share:
            why += f", on which {SHARE} would run all ranks over NCCL"
        try:
            target = simulated(why)
        except TargetError as error:
            target = Target("cpu", "gloo", f"{why}, and sim is unavailable: {error}")
    elif device == SIM:
        target = simulated("as asked")
    elif device == "cpu":
        target = Target("cpu", "gloo", "as asked")
    elif device == machine.accelerator:
        target = real(f"as asked: found {found}")
    else:
        kind = "CUDA GPU" if device == "cuda" else f"'{device}' device"
        choices = ["auto", *([machine.accelerator] if machine.accelerator else []), SIM, "cpu"]
        raise TargetError(
            f"--fsdp-device={device}, but torch finds no {kind} on this machine. "
            f"Check the driver and the visible devices, or choose one of: {', '.join(choices)}."
        )
    target = _with_backend(target, backend or target.backend, machine)
    if caching_allocator and target.device != SIM:
        raise TargetError(
            f"--fsdp-sim-allocator is for sim, and the device is {target.device} ({target.reason})"
        )
    unused = bool(count) and not target.is_real
    target = replace(target, caching_allocator=caching_allocator, passes_over_gpu=unused)
    return _shared(target) if share else target


def _serves(backend: str, device: str | None) -> bool:
    return backend != "gloo" or device in _GLOO_DEVICES


def _shared(target: Target) -> Target:
    if not target.devices:
        return replace(target, reason=f"{target.reason}; no rank needs to share a device")
    if target.shares_devices:
        return target
    if target.backend not in _SHARING_BACKENDS:
        raise TargetError(
            f"{SHARE} works over nccl, and {target.device} devices use {target.backend}"
        )
    return replace(target, poses_as_hosts=True)


def _with_backend(target: Target, backend: str, machine: Machine) -> Target:
    if not target.is_real:
        # gloo is the way to ask for a backend that needs no GPU of its own, and sim's is one.
        if backend not in (target.backend, "gloo"):
            raise TargetError(
                f"--fsdp-backend={backend} cannot run on {target.device} ({target.reason}), "
                f"which uses {target.backend}"
            )
        return target
    if backend not in machine.backends:
        raise TargetError(
            f"this build of torch has no backend '{backend}'; it has {', '.join(machine.backends)}"
        )
    if not _serves(backend, target.device):
        raise TargetError(
            f"gloo cannot move tensors on {target.device} devices; install the device's own "
            "backend, and name it with --fsdp-backend if torch does not take it by itself"
        )
    return replace(target, backend=backend)
