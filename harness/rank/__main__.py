"""The template process: it imports torch once, never touches a device, and forks the ranks.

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
import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

from fsdp_conformance.harness import messages
from fsdp_conformance.harness.messages import Channel, Collect, Hello, Ready, Restart, Start
from fsdp_conformance.harness.processes import DUMP_STACKS, die_with_parent, read_all
from fsdp_conformance.harness.target import HIDE_ACCELERATORS, SIM, Target

if TYPE_CHECKING:
    from fsdp_conformance.harness.adapter.base import Adapter


def main(descriptor: str, parent: str, state: str | None = None) -> NoReturn:
    die_with_parent(int(parent), signal.SIGTERM)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    gc.disable()  # Nearly all that the imports create stays, so collecting it only takes time.
    channel = Channel(socket.socket(fileno=int(descriptor)))
    directory, environment = os.getcwd(), dict(os.environ)

    def restart(note: Restart) -> NoReturn:
        memory = os.memfd_create("restart", 0)
        os.write(memory, messages.encode(note).encode())
        os.chdir(directory)
        channel.socket.set_inheritable(True)
        command = sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]
        os.execve(sys.executable, [*command, descriptor, parent, str(memory)], environment)

    try:
        note = messages.decode(read_all(int(state))) if state else None
        start = note.start if note else channel.receive()
        assert isinstance(start, Start)
        sys.path[:] = start.sys_path
        if state:
            os.close(int(state))
        if (note.target.device if note else start.device) in (SIM, "cpu"):
            os.environ.update(HIDE_ACCELERATORS)
        if note and note.cuda_on_sim:
            _point_cuda_at_sim(note)
        if note and note.cold:
            _serve_cold(channel, note)
        _serve_warm(channel, start, note, restart)
    except (EOFError, ConnectionError):
        os._exit(0)


def _point_cuda_at_sim(note: Restart) -> None:
    import torch._dynamo  # noqa: F401 - It keeps tables of torch's own functions.

    from fsdp_conformance.harness import devices

    devices.point_cuda_at_sim(note.target, note.start.most_ranks)


def _serve_warm(
    channel: Channel,
    start: Start,
    note: Restart | None,
    restart: Callable[[Restart], NoReturn],
) -> NoReturn:
    from fsdp_conformance.harness import devices
    from fsdp_conformance.harness.rank import forking, worker

    threads = _thread_count()
    target, adapter = _load(channel, start, note.target if note else None)
    cuda_on_sim = bool(adapter.cuda_on_sim) and target.device == SIM
    if not note and (cuda_on_sim or target.passes_over_gpu):
        restart(Restart(start, target, cuda_on_sim))
    channel.send(_hello(target, adapter, cuda_on_sim))
    # Every optimizer imports this on first use, which would cost each fresh rank a second.
    import torch._dynamo  # noqa: F401

    collect = channel.receive()
    assert isinstance(collect, Collect)

    def fork_if_safe() -> forking.Birth:
        if devices.driver_is_open() or _in_child(lambda: devices.in_bad_fork(target)):
            spoiled = "an import started the device's driver"
        elif _thread_count() > threads:
            spoiled = "an import started a thread"
        else:
            channel.send(Ready())
            return forking.serve(channel, start.scratch)
        restart(Restart(start, target, cuda_on_sim, collect.files, spoiled))

    worker.run(start, target, collect.files, adapter, fork_if_safe)


def _serve_cold(channel: Channel, note: Restart) -> NoReturn:
    from fsdp_conformance.harness.adapter.loading import load_adapter
    from fsdp_conformance.harness.rank import forking, worker

    channel.send(Ready(note.cold))
    birth = forking.serve(channel, note.start.scratch)
    adapter = load_adapter(note.start.impl)
    worker.run(note.start, note.target, note.files, adapter, lambda: birth)


def _load(channel: Channel, start: Start, chosen: Target | None) -> tuple[Target, Adapter]:
    from fsdp_conformance.harness import devices, target
    from fsdp_conformance.harness.adapter.loading import AdapterError, load_adapter

    def build() -> str:
        path = devices.build_simulator(lambda text: channel.send(messages.Progress(text)))
        channel.send(messages.Progress(""))
        return path

    try:
        if chosen:
            return chosen, load_adapter(start.impl)
        machine = _in_child(devices.survey)
        adapter = load_adapter(start.impl)
        if devices.vendor_backend() != machine.vendor_backend:
            machine = _in_child(devices.survey)  # The adapter's import registered its device.
        chosen = target.choose(
            *(start.device, start.backend, machine, build, start.sim_devices),
            share=start.share_devices,
            caching_allocator=start.caching_allocator,
        )
    except (AdapterError, target.TargetError, ChildProcessError) as error:
        channel.send(messages.Rejected(str(error)))
        os._exit(0)
    return chosen, adapter


def _hello(target: Target, adapter: Adapter, cuda_on_sim: bool) -> Hello:
    import torch

    # A subclass of the torch adapter is not torch, so a name is not inherited.
    own, by_class, *inherited = (vars(each).get("name") for each in (adapter, *type(adapter).mro()))
    name = str(own or by_class or type(adapter).__name__)
    implementation = messages.Implementation(
        name=name,
        lineage=[name, *(str(each) for each in inherited if each)],
        version=str(adapter.version),
        capabilities=sorted(adapter.capabilities),
        shims=list(adapter.shims(target.device)),
        deviations=str(adapter.deviations) if adapter.deviations else None,
        cuda_on_sim=cuda_on_sim,
    )
    return Hello(target, implementation, str(torch.__version__))


def _in_child(ask: Callable[[], Any]) -> Any:
    """The answer of `ask` in a throwaway fork."""
    reader, writer = os.pipe()
    if (pid := os.fork()) == 0:
        with contextlib.suppress(BaseException):
            try:
                answer = [ask(), None]
            except Exception as error:
                answer = [None, f"{type(error).__name__}: {error}"]
            os.write(writer, messages.encode(answer).encode())
        os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        value, problem = messages.decode(pipe.read() or '[null, "the process died"]')
    os.waitpid(pid, 0)
    if problem:
        raise ChildProcessError(f"torch could not list this machine's devices: {problem}")
    return value


def _thread_count() -> int:
    return len(os.listdir("/proc/self/task"))


if __name__ == "__main__":
    main(*sys.argv[1:])
