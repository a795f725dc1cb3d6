"""Share a machine's devices among xdist workers and separate runs.

A lease is a lock on a file per device, so the kernel frees it when its holder dies. Whoever
wants devices first takes the turnstile, and keeps it until it has them all. Only one claimant at
a time holds part of what it needs, so none can deadlock, and a large claim is not starved.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

TURN_SECONDS = 30
"""How long a pool keeps its devices before it gives way: starting NCCL again is not free."""


class _Lock:
    def __init__(self, name: str) -> None:
        # Not under TMPDIR: jobs that share a machine's GPUs seldom share that.
        directory = Path(os.environ.get("FSDP_CONFORMANCE_LEASES", "/tmp/fsdp-conformance-leases"))
        with contextlib.suppress(FileExistsError):
            directory.mkdir(parents=True)
            directory.chmod(0o1777)
        path = directory / f"{name}.lock"
        with contextlib.suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL))
            path.chmod(0o644)
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)

    def take(self) -> bool:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def release(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        os.close(self._descriptor)


class Lease:
    """`count` of the named devices; waits for them if need be."""

    def __init__(self, devices: Sequence[str], count: int, waiting: Callable[[], None]) -> None:
        self.indices: list[int] = []
        # Two locks on one file would wait for each other.
        devices = [name + "+" * devices[:index].count(name) for index, name in enumerate(devices)]
        # A turnstile per device, taken in order: runs that share no device never block each other.
        self._turnstiles: list[_Lock] = []
        self._locks: list[_Lock] = []
        try:
            self._turnstiles += (_Lock(f"turn-{name}") for name in sorted(devices))
            self._locks += map(_Lock, devices)
            self._acquire(count, waiting)
        except BaseException:
            self.close()
            raise
        self._since = time.monotonic()

    def _acquire(self, count: int, waiting: Callable[[], None]) -> None:
        started, told = time.monotonic(), False

        def pause() -> None:
            nonlocal told
            time.sleep(0.02)
            if not told and time.monotonic() - started > 1:
                told = True
                waiting()

        for turnstile in self._turnstiles:
            while not turnstile.take():
                pause()
        while len(self.indices) < count:
            free = (
                i for i, lock in enumerate(self._locks) if i not in self.indices and lock.take()
            )
            if (index := next(free, None)) is None:
                pause()
            else:
                self.indices.append(index)
        self.indices.sort()
        for turnstile in self._turnstiles:
            turnstile.release()

    def should_give_way(self) -> bool:
        """Whether this lease has had its turn, and somebody is waiting."""
        if time.monotonic() - self._since < TURN_SECONDS:
            return False
        for turnstile in self._turnstiles:
            if not turnstile.take():
                return True
            turnstile.release()
        return False

    def close(self) -> None:
        for lock in (*self._locks, *self._turnstiles):
            lock.release()
            lock.close()
