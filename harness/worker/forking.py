"""The fork server's main loop: fork ranks, signal them, and tell pytest how they ended."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import select
import signal
import socket
import sys
from dataclasses import dataclass

from fsdp_conformance.harness.protocol.channel import Channel
from fsdp_conformance.harness.protocol.messages.fork_server import Exited, Fork, Forked, SignalRank
from fsdp_conformance.harness.protocol.processes import DUMP_STACKS, RankFiles, die_with_parent


@dataclass(frozen=True)
class NewRank:
    """What a new rank starts with."""

    order: Fork
    files: RankFiles
    channel: Channel


def serve(channel: Channel) -> NewRank:
    """Serve pytest until it goes away. Returns only in a new rank."""
    # Frozen objects are never scanned, so a rank's collections are quick and copy no pages.
    gc.freeze()
    gc.enable()
    children: set[int] = set()
    woken, wake = socket.socketpair()
    wake.setblocking(False)
    signal.set_wakeup_fd(wake.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    server = os.getpid()
    with contextlib.suppress(ConnectionError):
        while True:
            while channel.inbox:
                message = channel.inbox.popleft()
                if isinstance(message, SignalRank) and message.pid in children:
                    os.kill(message.pid, message.number)
                elif isinstance(message, Fork):
                    files = RankFiles(*channel.take_descriptors(len(RankFiles._fields)))
                    sys.stdout.flush()
                    if (pid := os.fork()) == 0:
                        return _become_rank(message, files, server, [channel.socket, woken, wake])
                    children.add(pid)
                    for descriptor in files:
                        os.close(descriptor)
                    channel.send(Forked(message, pid))
            readable = select.select([channel.socket, woken], [], [])[0]
            if woken in readable:
                woken.recv(4096)
                _reap(channel, children)
            if channel.socket in readable and not channel.fill():
                break
    os._exit(0)  # The supervisor ends the ranks.


def _reap(channel: Channel, children: set[int]) -> None:
    for pid in list(children):
        if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            _kill_group(pid)  # Before reaping, while no other process can have this id.
            children.remove(pid)
            channel.send(Exited(pid, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _kill_group(pid: int) -> None:
    """End a rank and whatever it started."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


def _become_rank(
    order: Fork, files: RankFiles, server: int, inherited: list[socket.socket]
) -> NewRank:
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    die_with_parent(server)
    os.setpgid(0, 0)
    for each in inherited:
        each.close()
    for descriptor in files:
        os.set_inheritable(descriptor, False)
    os.dup2(files.stdout, 1)
    os.dup2(files.stderr, 2)
    report_stacks(files)
    os.environ.update(
        RANK=str(order.rank),
        WORLD_SIZE=str(order.size),
        LOCAL_RANK=str(order.device_index),
        LOCAL_WORLD_SIZE=str(order.local_size),
    )
    return NewRank(order, files, Channel(socket.socket(fileno=files.channel)))


def report_stacks(files: RankFiles) -> None:
    """Write Python stacks where pytest reads them: on a fatal signal, and when asked."""
    faulthandler.enable(files.stacks)
    faulthandler.register(DUMP_STACKS, files.stacks)
