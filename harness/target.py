"""Choose the device and the backend, and a device for each rank. Nothing here needs hardware."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

SIM = "sim"
SIM_BACKEND = "simccl"
SIM_DEVICES = 8
"""How many simulated devices there are, unless the world is larger."""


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

    @property
    def shares_devices(self) -> bool:
        """Whether several ranks may use one device, which NCCL forbids."""
        return self.backend == "gloo"

    def devices_for(self, world_size: int) -> int:
        """How many devices a pool leases."""
        return min(world_size, len(self.devices))

    def shortage(self, world_size: int) -> str | None:
        """Why the hardware cannot run this many ranks, if it cannot."""
        if not self.devices or self.shares_devices or world_size <= len(self.devices):
            return None
        hint = "" if self.device == SIM else "; --fsdp-backend=gloo lets ranks share one"
        return (
            f"{world_size} ranks need {world_size} {self.device} devices, "
            f"and this machine shows {len(self.devices)}{hint}"
        )

    def pools(self, world_size: int, cores: int) -> int:
        """How many pools can run side by side."""
        return max(1, (len(self.devices) or cores) // world_size)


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
        default = machine.default_backend or "gloo"
        return Target(str(machine.accelerator), default, reason, machine.devices, machine.model)

    count = len(machine.devices)
    found = f"{count} {machine.accelerator} device{'s' * (count != 1)}" if count else ""
    if device == "auto" and count >= 2:
        target = real(f"auto: found {found}")
    elif device == "auto":
        why = f"auto: found only {found}" if count else "auto: found no accelerator"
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
    return _with_backend(target, backend or target.backend, machine)


def _with_backend(target: Target, backend: str, machine: Machine) -> Target:
    if target.device in (SIM, "cpu"):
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
    return replace(target, backend=backend)
