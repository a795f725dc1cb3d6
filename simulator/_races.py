"""The race checker's Python side: start and stop it, name call sites, and word its findings."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = ("/_ops.py", "/_tensor.py", "/c10d_logger.py", "/_contextlib.py", "/collectives.py")
_CONFLICTS = (("reads", "writes"), ("writes", "reads"), ("writes", "writes"))
"""What the later and the earlier operation do, by `Kind` in csrc/races.cpp. The next is reuse."""


@dataclass(frozen=True)
class Operation:
    """One kernel, copy or collective."""

    index: int
    """Its place in the order in which the host issued them."""
    name: str
    stream: int | None
    """The stream's id; None for the host's own access to pinned memory."""
    site: str

    def __str__(self) -> str:
        where = "the host" if self.stream is None else f"stream {self.stream}"
        return f"{self.name} on {where} at {self.site}"


@dataclass
class RaceCheck:
    """What `check_races` found. It is filled in when the block ends."""

    races: list[str] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    @staticmethod
    def concurrent(first: Operation, second: Operation) -> bool:
        """Whether neither operation waits for the other. Valid until the next check starts."""
        earlier, later = sorted((first.index, second.index))
        return not torch.ops.fsdp_sim.happens_before(earlier, later)


@contextmanager
def check_races() -> Iterator[RaceCheck]:
    """Find a block's accesses that a GPU could run in either order. Earlier work counts as over."""
    sites: dict[str, int] = {}
    finder = ctypes.CFUNCTYPE(ctypes.c_int64)(lambda: sites.setdefault(_call_site(), len(sites)))
    check = RaceCheck()
    torch.ops.fsdp_sim.start_check(ctypes.cast(finder, ctypes.c_void_p).value)
    try:
        yield check
    finally:
        findings = torch.ops.fsdp_sim.stop_check()
    places = list(sites)
    rows = enumerate(zip(*torch.ops.fsdp_sim.operations(), strict=True))
    check.operations = [
        Operation(index, name, None if stream < 0 else stream, places[site])
        for index, (name, site, stream) in rows
    ]
    races = []
    for start in range(0, len(findings), 4):
        kind, first, second, freed_at = findings[start : start + 4]
        earlier, later = check.operations[first], check.operations[second]
        if kind < len(_CONFLICTS):
            does, did = _CONFLICTS[kind]
            races.append(
                f"{later}\n  {does} memory, and does not wait for\n{earlier},\n  which {did} it"
            )
        else:
            freed = f"was freed at {places[freed_at]}" if freed_at >= 0 else "was freed"
            races.append(
                f"memory {freed} while\n{earlier}\n  may still use it, and be handed to\n{later}"
            )
    check.races = list(dict.fromkeys(races))


def _call_site() -> str:
    """The innermost Python line, and the innermost one outside torch."""
    frame: FrameType | None = sys._getframe(1).f_back
    while frame and frame.f_code.co_filename.endswith(_PLUMBING):
        frame = frame.f_back
    frames = [frame] if frame else []
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        # A sharding library's own line says more than the torch function that it called.
        if (
            len(frames) == 1
            and frame is not frames[0]
            and "fsdp" in frame.f_code.co_filename[len(_TORCH) :]
        ):
            frames.append(frame)
        frame = frame.f_back
    frames += [frame] if frame and frame not in frames else []
    lines = (
        f"{os.path.basename(each.f_code.co_filename)}:{each.f_lineno} in {each.f_code.co_name}"
        for each in frames
    )
    return ", from ".join(lines) or "autograd"
