"""Messages over a socket."""

from __future__ import annotations

import socket
from collections import deque
from collections.abc import Sequence

from msgspec import Struct

from fsdp_conformance.harness.protocol.codec import decode, encode
from fsdp_conformance.harness.protocol.messages.fork_server import FromForkServer, ToForkServer
from fsdp_conformance.harness.protocol.messages.nodes import FromNode, ToNode
from fsdp_conformance.harness.protocol.messages.ranks import FromRank, ToRank

Message = ToForkServer | FromForkServer | ToRank | FromRank | ToNode | FromNode


class _Envelope(Struct, array_like=True):
    """msgspec analyses a bare union anew on each call, and a class only once."""

    message: Message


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
        data = encode(_Envelope(message)).encode() + b"\n"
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
        self.inbox.extend(decode(line, _Envelope).message for line in lines)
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
