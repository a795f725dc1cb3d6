"""The fork server: it imports torch once, never touches a device, and forks the ranks.

It also imports the adapter and the test files, so that a fresh rank costs only a fork. If one of
them spoils it for forking, it starts again *cold*, and each rank imports them after the fork.
It also starts again for what must be in place before the library is imported: `cuda_on_sim`, and
the hiding of a GPU that `auto` has passed over.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, TypeVar

from fsdp_conformance.harness.protocol.channel import Channel
from fsdp_conformance.harness.protocol.codec import decode, encode
from fsdp_conformance.harness.protocol.messages.base import Ready
from fsdp_conformance.harness.protocol.messages.fork_server import (
    Collect,
    Progress,
    Rejected,
    Start,
)
from fsdp_conformance.harness.protocol.processes import DUMP_STACKS, read_all
from fsdp_conformance.harness.protocol.target import (
    CPU,
    HIDE_ACCELERATORS,
    SIM,
    Target,
    TargetError,
)
from fsdp_conformance.harness.spec.warning_filters import without_errors
from fsdp_conformance.harness.worker.supervisor import fork_supervised

if TYPE_CHECKING:
    from fsdp_conformance.harness.adapter.base import Adapter


T = TypeVar("T")


@dataclass(frozen=True)
class Restart:
    """What a fork server leaves for itself when it starts again."""

    start: Start
    target: Target
    cuda_on_sim: bool
    files: list[str] = field(default_factory=list)
    cold: str = ""
    """Why each rank must import the adapter and these files itself, if so."""


def main(descriptor: str, parent: str, scratch: str, state: str | None = None) -> NoReturn:
    if not state:
        fork_supervised(int(parent), int(descriptor), scratch)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    gc.disable()  # Nearly all that the imports create stays, so collecting it only takes time.
    channel = Channel(socket.socket(fileno=int(descriptor)))
    directory, environment = os.getcwd(), dict(os.environ)

    def restart(note: Restart) -> NoReturn:
        memory = os.memfd_create("restart", 0)
        os.write(memory, encode(note).encode())
        os.chdir(directory)
        channel.socket.set_inheritable(True)
        command = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [*command, descriptor, parent, scratch, str(memory)], environment)

    try:
        note = decode(read_all(int(state)), Restart) if state else None
        start = note.start if note else channel.receive()
        assert isinstance(start, Start)
        sys.path[:] = start.sys_path
        if state:
            os.close(int(state))
        if (note.target.device if note else start.device) in (SIM, CPU):
            os.environ.update(HIDE_ACCELERATORS)
        if note and note.cuda_on_sim:
            _point_cuda_at_sim(note)
        if note and note.cold:
            _serve_cold(channel, note)
        _serve_warm(channel, start, note, restart)
    except (EOFError, ConnectionError):
        os._exit(0)


@without_errors()
def _point_cuda_at_sim(note: Restart) -> None:
    import torch._dynamo  # noqa: F401 - It keeps tables of torch's own functions.

    from fsdp_conformance.harness.worker import hardware

    hardware.point_cuda_at_sim(note.target, note.start.most_ranks)


def _serve_warm(
    channel: Channel,
    start: Start,
    note: Restart | None,
    restart: Callable[[Restart], NoReturn],
) -> NoReturn:
    with without_errors():
        from fsdp_conformance.harness.worker import describing, forking, hardware, rank_session

        threads = _thread_count()
        target, adapter = _load(channel, start, note.target if note else None)
        cuda_on_sim = bool(adapter.cuda_on_sim) and target.device == SIM
        if not note and (cuda_on_sim or target.passes_over_gpu):
            restart(Restart(start, target, cuda_on_sim))
        channel.send(describing.hello(start, target, adapter, cuda_on_sim))
        # Every optimizer imports this on first use, which would cost each fresh rank a second.
        import torch._dynamo  # noqa: F401

    collect = channel.receive()
    assert isinstance(collect, Collect)

    def fork_if_safe() -> forking.NewRank:
        if not hardware.can_fork(target):
            reason = "an import started the device's driver"
        elif _thread_count() > threads:
            reason = "an import started a thread"
        else:
            channel.send(Ready())
            return forking.serve(channel)
        restart(Restart(start, target, cuda_on_sim, collect.files, reason))

    rank_session.run(start, target, collect.files, adapter, fork_if_safe)


def _serve_cold(channel: Channel, note: Restart) -> NoReturn:
    with without_errors():
        from fsdp_conformance.harness.worker import forking, rank_session

    channel.send(Ready(note.cold))
    rank = forking.serve(channel)
    adapter = _import_library(note.start, note.target.plugin)
    rank_session.run(note.start, note.target, note.files, adapter, lambda: rank)


@without_errors()
def _import_library(start: Start, plugin: str) -> Adapter:
    from fsdp_conformance.harness.adapter.loading import load_adapter
    from fsdp_conformance.harness.devices.registry import load_plugin

    if plugin:  # It may register the device type that the adapter's import needs.
        load_plugin(plugin)
    return load_adapter(start.impl, start.options)


def _load(channel: Channel, start: Start, chosen: Target | None) -> tuple[Target, Adapter]:
    from fsdp_conformance.harness.adapter.loading import AdapterError
    from fsdp_conformance.harness.devices.registry import DeviceError
    from fsdp_conformance.harness.worker import choosing, hardware

    def build() -> str:
        path = hardware.build_simulator(lambda text: channel.send(Progress(text)))
        channel.send(Progress(""))
        return path

    def survey() -> choosing.Machine:
        return _in_child(lambda: hardware.survey(start.device), choosing.Machine)

    try:
        if chosen:
            return chosen, _import_library(start, chosen.plugin)
        machine = survey()
        adapter = _import_library(start, machine.plugin)
        if hardware.vendor_backend() != machine.vendor_backend:
            machine = survey()  # An import has registered a device.
        chosen = choosing.choose(
            *(start.device, start.backend, machine, build, start.sim_devices),
            share=start.share_devices,
            caching_allocator=start.caching_allocator,
            cpu_backend=bool(adapter.cpu_backend),
        )
    except (AdapterError, DeviceError, TargetError) as error:
        channel.send(Rejected(str(error)))
        os._exit(0)
    return chosen, adapter


def _in_child(ask: Callable[[], T], kind: type[T]) -> T:
    """The answer of `ask` in a throwaway fork."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        code = 1
        with contextlib.suppress(BaseException), open(writer, "w") as pipe:
            try:
                pipe.write(encode(ask()))
                code = 0
            except Exception as error:
                pipe.write(f"{type(error).__name__}: {error}")
        os._exit(code)
    os.close(writer)
    with open(reader) as pipe:
        answer = pipe.read()
    if os.waitpid(pid, 0)[1]:
        raise TargetError(f"cannot list this machine's devices: {answer or 'the process died'}")
    return decode(answer, kind)


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


if __name__ == "__main__":
    main(*sys.argv[1:])
