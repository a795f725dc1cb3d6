"""The fork server's parent, which ends all that the run has started.

It adopts the orphans among its descendants, so a session of their own does not hide them. And it
runs no library's code, so it still acts when the fork server is stuck or dead.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shutil
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from fsdp_conformance.harness.protocol.processes import DUMP_STACKS, die_with_parent

_PR_SET_CHILD_SUBREAPER = 36
_SIGNALS = {signal.SIGTERM, signal.SIGCHLD, DUMP_STACKS}


def fork_supervised(parent: int, channel: int, scratch: str) -> None:
    """Returns in a child, which alone keeps `channel`. This process stays as its supervisor."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    die_with_parent(parent, signal.SIGTERM)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    supervisor = os.getpid()
    if (server := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        die_with_parent(supervisor)
        return
    os.close(channel)
    code = _wait_for(server)
    _kill_descendants()
    shutil.rmtree(scratch, ignore_errors=True)
    _exit_with(code)


def _wait_for(server: int) -> int:
    """Its exit code, or 0 if the run ends first."""
    while (number := signal.sigwait(_SIGNALS)) != signal.SIGTERM:
        if number == DUMP_STACKS:
            os.kill(server, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == server:
                return os.waitstatus_to_exitcode(ended[1])
    return 0


def _kill_descendants() -> None:
    """A generation at a time: only a child's id is sure not to have gone to another process."""
    while children := list(_children()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _children() -> Iterator[int]:
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            _, parent, *_ = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(name)


def _exit_with(code: int) -> NoReturn:
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
        signal.raise_signal(-code)
    os._exit(code)
