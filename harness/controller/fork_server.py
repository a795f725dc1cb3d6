"""pytest's handle on the fork server."""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Sequence

from fsdp_conformance.harness.controller.stacks import tidy_stacks
from fsdp_conformance.harness.protocol.channel import Channel, Message
from fsdp_conformance.harness.protocol.messages.base import Ready
from fsdp_conformance.harness.protocol.messages.fork_server import (
    Collect,
    Exited,
    Fork,
    Forked,
    Hello,
    Progress,
    Rejected,
    SignalRank,
    Start,
)
from fsdp_conformance.harness.protocol.processes import DUMP_STACKS, describe_exit, read_all

_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_DEFAULT_ENVIRONMENT = {
    # One thread a rank: the models are small, and thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # With glibc's caches of small blocks, aligned tensors fragment the heap and ranks grow.
    # The thresholds keep freed pages for the next tensor, which saves faulting them in again.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    f":glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.trim_threshold={256 << 20}",
    # With this, `torch.cuda.is_available()` in an import does not spoil the fork.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
_IMPORT_SECONDS = 30
"""Time for imports, on top of a case's deadline."""
_BUILD_SECONDS = 1800


class ForkServerError(Exception):
    """No rank can be forked; the message says why."""


class ForkServer:
    """Starts at once, so that it imports torch while pytest does."""

    def __init__(self, start: Start, directory: str, timeout: float, loopback: bool) -> None:
        self.scratch = os.path.join(tempfile.gettempdir(), f"fsdp-conformance-{uuid.uuid4().hex}")
        self.exits: dict[int, int] = {}
        """The exit code of each rank that has ended, by process id."""
        self._patience = timeout + _IMPORT_SECONDS
        self._collecting = False
        self._output = os.memfd_create("fork-server-output")
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), self.scratch]
            defaults = _DEFAULT_ENVIRONMENT | (_LOOPBACK if loopback else {})
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "fsdp_conformance.harness.worker", *arguments],
                cwd=directory,
                env=defaults | dict(os.environ) | {"PYTHONOPTIMIZE": ""},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is pytest's to handle.
            )
        self.channel = Channel(ours)
        self.channel.send(start)

    def hello(self, progress: Callable[[str], None]) -> Hello:
        answer = self._answer(self._patience)
        while isinstance(answer, Progress):
            if answer.text:
                progress(answer.text)
            answer = self._answer(_BUILD_SECONDS if answer.text else self._patience)
        if isinstance(answer, Rejected):
            raise ForkServerError(answer.reason)
        assert isinstance(answer, Hello)
        return answer

    def collect(self, files: Sequence[str]) -> str:
        """Have the test files imported. Returns why each rank must import them itself, if so."""
        if not self._collecting:  # Or an exception has cut an earlier wait short.
            os.mkdir(self.scratch, 0o700)  # Only now, so that a run without cases leaves nothing.
            self._collecting = True
            self._send(Collect(list(files)))
        answer = self._answer(self._patience)
        assert isinstance(answer, Ready)
        return answer.caveat

    def fork(self, order: Fork, descriptors: Sequence[int]) -> int:
        self._send(order, descriptors)
        while True:
            answer = self._answer(self._patience)
            assert isinstance(answer, Forked)
            if answer.order == order:
                return answer.pid
            self.signal(answer.pid, signal.SIGKILL)  # An exception cut the wait for it short.

    def signal(self, pid: int, number: int) -> None:
        self._send(SignalRank(pid, number))

    def poll(self) -> bool:
        """Read what has arrived, noting the ranks that ended. Raises if the fork server is gone."""
        if not self.channel.fill():
            raise self._failure(describe_exit(self._process.wait()))
        for message in list(self.channel.inbox):
            if isinstance(message, Exited):
                self.exits[message.pid] = message.code
                self.channel.inbox.remove(message)
        return True

    def _send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # Waiting for an answer finds out why.
            self.channel.send(message, descriptors)

    def _answer(self, seconds: float) -> Message:
        deadline = time.monotonic() + seconds
        while not self.channel.inbox:
            if select.select([self.channel], [], [], max(0, deadline - time.monotonic()))[0]:
                self.poll()
            else:
                self._process.send_signal(DUMP_STACKS)
                time.sleep(0.2)
                self._process.terminate()
                raise self._failure(f"hung for {seconds:g} s")
        return self.channel.inbox.popleft()

    def _failure(self, what: str) -> ForkServerError:
        output = tidy_stacks(read_all(self._output).decode(errors="replace"))[-6000:]
        return ForkServerError(
            f"the process that imports the adapter and the tests {what}\n{output}".strip()
        )

    def close(self) -> None:
        self._process.terminate()
        self.channel.close()
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        os.close(self._output)
        shutil.rmtree(self.scratch, ignore_errors=True)
