"""Where the ranks run, and a device for each. Nothing here needs hardware."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

CPU = "cpu"
SIM = "sim"
SIM_BACKEND = "simccl"
SIM_DEVICES = 8
"""How many simulated devices there are, unless the world is larger."""
SHARE = "--fsdp-share-devices"

SHARING_BACKENDS = ("nccl", SIM_BACKEND)
HIDE_ACCELERATORS = {
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "-1",
    "ONEAPI_DEVICE_SELECTOR": "!*:gpu",
}
"""Parts of torch use any GPU that they can see, whatever device their tensors are on."""


class TargetError(Exception):
    """What was asked for cannot run on this machine; the message says why."""


@dataclass(frozen=True)
class Target:
    """Where the ranks run."""

    device: str
    """The name for `--fsdp-device`."""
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
    is_accelerator: bool = True
    unique_names: bool = False
    """No two devices have the same name, even on different machines."""
    plugin: str = ""
    """The `module:Class` of a device that is not built in."""
    cpu_backend: bool = False
    """The world has gloo for CPU tensors, beside `backend`."""

    @property
    def is_real(self) -> bool:
        return self.device not in (SIM, CPU)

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
        where = f"{counted(len(self.devices), self.device)} where they outnumber the devices"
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
        hint = f"; {SHARE} lets ranks share one" * (self.backend in SHARING_BACKENDS)
        return (
            f"{world_size} ranks need {world_size} {self.device} devices, "
            f"and this machine shows {len(self.devices)}{hint}"
        )

    def pools(self, world_size: int, cores: int) -> int:
        """How many pools can run side by side."""
        return max(1, (len(self.devices) or cores) // world_size)


def counted(count: int, kind: str | None) -> str:
    return f"{count} {kind} device{'s' * (count != 1)}"


def shared_shortage(targets: Sequence[Target], counts: Sequence[int]) -> str | None:
    """Why nodes that show the same devices cannot each lease some for their count of ranks."""
    for mine in targets if targets[0].unique_names else ():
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
