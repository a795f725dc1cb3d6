"""What both sides know about the processes."""

from __future__ import annotations

import ctypes
import os
import signal
from collections.abc import Sequence
from typing import NamedTuple

import pytest

DUMP_STACKS = signal.SIGRTMIN + 3
"""Makes a process write its threads' Python stacks, whatever it is doing."""
_PR_SET_PDEATHSIG = 1


class RankFiles(NamedTuple):
    """A rank's file descriptors."""

    channel: int
    stdout: int
    stderr: int
    collectives: int
    """A file in memory, which pytest can read even when the rank is stuck or dead."""
    stacks: int


def die_with_parent(parent: int, number: int = signal.SIGKILL) -> None:
    """Have the kernel send this process a signal when its parent ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
    if os.getppid() != parent:
        os.kill(os.getpid(), number)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    known = {each.value: each.name for each in signal.Signals}
    hint = ", as the kernel does when memory runs out" if -code == signal.SIGKILL else ""
    name = known.get(-code, f"signal {-code}")
    return f"was killed by {name} ({signal.strsignal(-code)}){hint}"


def read_all(descriptor: int, offset: int = 0) -> bytes:
    return os.pread(descriptor, max(0, os.fstat(descriptor).st_size - offset), offset)


def item_key(item: pytest.Item) -> str:
    """A name for a test that does not depend on how pytest was called."""
    inside = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([str(item.path), *inside, item.name])


def with_options(arguments: Sequence[str], *options: str) -> list[str]:
    """pytest's command line with these as its last options, which win over the others."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return [*arguments[:cut], *options, *arguments[cut:]]
