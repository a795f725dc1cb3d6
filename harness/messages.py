"""What pytest, the template, the ranks and other nodes say to each other: typed JSON."""

from __future__ import annotations

import json
import socket
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fsdp_conformance.harness.target import Machine, Target

# pytest to the template


@dataclass(frozen=True)
class Start:
    """The first message: what to load, and how pytest was called."""

    impl: str
    device: str
    backend: str | None
    sim_devices: int | None
    most_ranks: int
    seed: int
    debug_rank: int | None
    args: list[str]
    sys_path: list[str]
    scratch: str
    share_devices: bool
    caching_allocator: bool


@dataclass(frozen=True)
class Collect:
    """Import these test files. The answer is `Ready`."""

    files: list[str]


@dataclass(frozen=True)
class Fork:
    """Start a rank. It comes with the descriptors of `RankFiles`. The answer is `Forked`."""

    rank: int
    size: int
    device_index: int
    store: str
    """A file on this node. The ranks meet through it, unless there is a `meeting`."""
    local_size: int
    meeting: str
    """The prefix in torchrun's store under which the ranks of several nodes meet."""


@dataclass(frozen=True)
class Signal:
    """Signal a rank, unless it has ended."""

    pid: int
    number: int


# The template to pytest


@dataclass(frozen=True)
class Progress:
    text: str


@dataclass(frozen=True)
class Implementation:
    """What an adapter says about itself."""

    name: str
    lineage: list[str]
    """That name, and those of the adapters that it derives from."""
    version: str
    capabilities: list[str]
    shims: list[str]
    deviations: str | None
    cuda_on_sim: bool


@dataclass(frozen=True)
class Hello:
    target: Target
    implementation: Implementation
    torch: str


@dataclass(frozen=True)
class Restart:
    """What a template leaves for itself when it starts again."""

    start: Start
    target: Target
    cuda_on_sim: bool
    files: list[str] = field(default_factory=list)
    cold: str = ""
    """Why each rank must import the adapter and these files itself, if so."""


@dataclass(frozen=True)
class Rejected:
    """The options cannot work."""

    reason: str


@dataclass(frozen=True)
class Forked:
    pid: int


@dataclass(frozen=True)
class Exited:
    pid: int
    code: int
    """The exit code, or minus the signal."""


# pytest to a rank


@dataclass(frozen=True)
class CheckGroup:
    """All ranks have joined, so try the default group. The answer is `Ready`."""


@dataclass(frozen=True)
class Run:
    """Run a test. The answer is `Done`, after `Ended` if it did not pass."""

    key: str
    case: str
    """The case's id, from which another node finds its own key."""
    tmp_path: str | None
    example: str = ""
    """For a test that is searched."""


@dataclass(frozen=True)
class Settle:
    """The collective logs agree, so it is safe to wait for the device. The answer is `Ready`."""

    after_failure: bool = False
    """The rank must also show that the failure has left no trace."""


@dataclass(frozen=True)
class Terminal:
    """The answer to `WantsTerminal`. If granted, it comes with standard input and output."""

    granted: bool
    problem: str = ""


# A rank to pytest


@dataclass(frozen=True)
class Ready:
    caveat: str = ""
    """From a rank: why it cannot be used again. From the template: why it could not stay warm."""


@dataclass(frozen=True)
class Ended:
    """The test did not pass on this rank. Sent at once, since its teardown may hang."""

    status: str
    summary: str
    traceback: str = ""
    when: float = 0.0
    refused: bool = False
    """The adapter refused this combination of options."""
    expected: bool = False
    """The test called `pytest.xfail`, or raised what its `xfail(raises=...)` names."""
    for_all: bool = False
    """The machine cannot run the case, whatever the other ranks make of it."""


@dataclass(frozen=True)
class Done:
    warnings: list[tuple[str, str, int]] = field(default_factory=list)
    """Text, file and line."""
    snapshots: list[tuple[str, int, str, bool]] = field(default_factory=list)
    """File, line and value of each expecttest snapshot under acceptance, and if it changed."""
    measurements: list[tuple[str, str, int]] = field(default_factory=list)
    log_is_whole: bool = True
    """It has issued no collective since `Ended`, when its log was closed."""


@dataclass(frozen=True)
class WantsTerminal:
    """The rank has reached a breakpoint."""


# The first node to another


@dataclass(frozen=True)
class Introduce:
    """The answer is `Hello`."""


@dataclass(frozen=True)
class Seats:
    """Start these ranks of a world. The answer is `Ready`."""

    size: int
    ranks: list[int]
    meeting: str


@dataclass(frozen=True)
class Clear:
    """Kill the ranks. The answer is `Ready`."""


@dataclass(frozen=True)
class Forward:
    rank: int
    message: Message


@dataclass(frozen=True)
class ShowStacks:
    """In a `Forward`: have the rank write its stacks."""


@dataclass(frozen=True)
class Look:
    """Ask whether a path exists there too. The answer is `Seen`."""

    path: str


@dataclass(frozen=True)
class Goodbye:
    """The last message, in either direction."""

    reason: str
    code: int = 2
    """What to exit with."""


# Another node to the first


@dataclass(frozen=True)
class Seen:
    exists: bool


@dataclass(frozen=True)
class News:
    """All that has come from a rank since the last news."""

    rank: int
    collectives: str = ""
    stdout: str = ""
    stderr: str = ""
    stacks: str = ""
    said: list[Message] = field(default_factory=list)
    exit_code: int | None = None


Message = (
    Start | Collect | Fork | Signal | Progress | Hello | Rejected | Forked | Exited
    | CheckGroup | Run | Settle | Terminal | Ready | Ended | Done | WantsTerminal
    | Introduce | Seats | Clear | Forward | ShowStacks | Look | Goodbye | Seen | News
)  # fmt: skip
_TYPES = {
    cls.__name__: cls for cls in (*Message.__args__, Implementation, Restart, Target, Machine)
}


def encode(value: object) -> str:
    return json.dumps(value, default=lambda each: {"type": type(each).__name__, **vars(each)})


def decode(text: str | bytes) -> Any:
    return json.loads(text, object_hook=lambda fields: _TYPES[fields.pop("type")](**fields))


class Channel:
    """One end of a socket pair, carrying a message on each line, and file descriptors."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.inbox: deque[Message] = deque()
        self._descriptors: list[int] = []
        self._partial = b""

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        data = encode(message).encode() + b"\n"
        if descriptors:
            data = data[socket.send_fds(self.socket, [data], descriptors) :]
        if data:
            self.socket.sendall(data)

    def fill(self) -> bool:
        """Read once into `inbox`. False means that the other end is gone."""
        try:
            data, descriptors, _, _ = socket.recv_fds(self.socket, 1 << 16, 64)
        except ConnectionError:
            return False
        self._descriptors += descriptors
        *lines, self._partial = (self._partial + data).split(b"\n")
        self.inbox.extend(decode(line) for line in lines)
        return bool(data)

    def receive(self) -> Message:
        while not self.inbox:
            if not self.fill():
                raise EOFError
        return self.inbox.popleft()

    def take_descriptors(self, count: int) -> list[int]:
        taken, self._descriptors = self._descriptors[:count], self._descriptors[count:]
        return taken

    def close(self) -> None:
        self.socket.close()
