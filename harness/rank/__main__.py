"""The template process: it imports torch once, never touches a device, and forks the ranks.

It also imports the adapter and the test files, so that a fresh rank costs only a fork. If one of
them spoils it for forking, it starts again *cold*, and each rank imports them after the fork.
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
from pathlib import Path
from typing import Any, NoReturn

from fsdp_conformance.harness import messages
from fsdp_conformance.harness.messages import Channel, Collect, Hello, Ready, Start
from fsdp_conformance.harness.processes import DUMP_STACKS, die_with_parent


def main(descriptor: str, parent: str, cold_state: str | None = None) -> NoReturn:
    die_with_parent(int(parent), signal.SIGTERM)
    faulthandler.enable()
    faulthandler.register(DUMP_STACKS)
    gc.disable()  # Nearly all that the imports create stays, so collecting it only takes time.
    channel = Channel(socket.socket(fileno=int(descriptor)))
    try:
        if cold_state:
            _serve_cold(channel, *messages.decode(Path(cold_state).read_text()))
        _serve_warm(channel, [descriptor, parent])
    except (EOFError, ConnectionError):
        os._exit(0)


def _serve_warm(channel: Channel, argv: list[str]) -> NoReturn:
    start = channel.receive()
    assert isinstance(start, Start)
    sys.path[:] = start.sys_path
    directory, environment = os.getcwd(), dict(os.environ)

    from fsdp_conformance.harness import devices
    from fsdp_conformance.harness.rank import forking, worker

    threads = _thread_count()
    hello, adapter = _load(channel, start)
    channel.send(hello)
    # Every optimizer imports this on first use, which would cost each fresh rank a second.
    import torch._dynamo  # noqa: F401

    collect = channel.receive()
    assert isinstance(collect, Collect)

    def fork_if_safe() -> forking.Birth:
        if devices.driver_is_open() or _in_child(lambda: devices.in_bad_fork(hello.target)):
            spoiled = "an import started the device's driver"
        elif _thread_count() > threads:
            spoiled = "an import started a thread"
        else:
            channel.send(Ready())
            return forking.serve(channel, start.scratch)
        state = Path(start.scratch, "cold.json")
        state.write_text(messages.encode([start, hello, collect, spoiled]))
        os.chdir(directory)
        os.environ.clear()
        os.environ.update(environment)
        channel.socket.set_inheritable(True)
        os.execv(sys.executable, [*sys.orig_argv[: -len(argv)], *argv, str(state)])

    worker.run(start, hello.target, collect.files, adapter, fork_if_safe)


def _serve_cold(
    channel: Channel, start: Start, hello: Hello, collect: Collect, why: str
) -> NoReturn:
    sys.path[:] = start.sys_path

    from fsdp_conformance.harness.adapter.loading import load_adapter
    from fsdp_conformance.harness.rank import forking, worker

    channel.send(Ready(why))
    birth = forking.serve(channel, start.scratch)
    adapter = load_adapter(start.impl)
    worker.run(start, hello.target, collect.files, adapter, lambda: birth)


def _load(channel: Channel, start: Start) -> tuple[Hello, Any]:
    import torch

    from fsdp_conformance.harness import devices, target
    from fsdp_conformance.harness.adapter.loading import AdapterError, load_adapter

    def build() -> str:
        path = devices.build_simulator(lambda text: channel.send(messages.Progress(text)))
        channel.send(messages.Progress(""))
        return path

    try:
        machine = _in_child(devices.survey)
        adapter = load_adapter(start.impl)
        if devices.vendor_backend() != machine.vendor_backend:
            machine = _in_child(devices.survey)  # The adapter's import registered its device.
        chosen = target.choose(start.device, start.backend, machine, build, start.sim_devices)
    except (AdapterError, target.TargetError, ChildProcessError) as error:
        channel.send(messages.Rejected(str(error)))
        os._exit(0)
    # A subclass of the torch adapter is not torch, so a name is not inherited.
    own, by_class, *inherited = (vars(each).get("name") for each in (adapter, *type(adapter).mro()))
    name = str(own or by_class or type(adapter).__name__)
    implementation = messages.Implementation(
        name=name,
        lineage=[name, *(str(each) for each in inherited if each)],
        version=str(adapter.version),
        capabilities=sorted(adapter.capabilities),
        shims=list(adapter.shims(chosen.device)),
        deviations=str(adapter.deviations) if adapter.deviations else None,
    )
    return Hello(chosen, implementation, str(torch.__version__)), adapter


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
