"""A channel between two nodes, through torchrun's store. So a run opens no port of its own."""

from __future__ import annotations

import contextlib
import itertools
import select
import socket
import threading
from typing import Any

from fsdp_conformance.harness.protocol.channel import Channel
from fsdp_conformance.harness.protocol.launch import Launch

_BEAT = 1.0
_MORE, _END = b".", b"!"


class Link:
    """Two threads carry `channel`'s bytes as numbered keys. An empty one is a sign of life."""

    def __init__(self, launch: Launch, peer: int, patience: float) -> None:
        near, self._far = socket.socketpair()
        self.channel = Channel(near)
        self.problem = "it hung up"
        """Why the channel has ended, once it has."""
        self._patience = patience
        self._out: Any = launch.connect(patience)  # Its annotations leave out that it takes bytes.
        self._in = launch.connect(patience)
        self._outbox, self._inbox = f"{launch.node}>{peer}", f"{peer}>{launch.node}"
        self._awaited = ""
        self._sender = threading.Thread(target=self._carry_out, daemon=True)
        self._receiver = threading.Thread(target=self._carry_in, daemon=True)
        self._sender.start()
        self._receiver.start()

    def _carry_out(self) -> None:
        with contextlib.suppress(RuntimeError, OSError):  # The receiver says what happened.
            for number in itertools.count():
                readable = select.select([self._far], [], [], _BEAT)[0]
                data = self._far.recv(1 << 20) if readable else b""
                ended = bool(readable) and not data
                self._out.set(f"{self._outbox}/{number}", _END if ended else _MORE + data)
                if ended:
                    return

    def _carry_in(self) -> None:
        from torch.distributed import DistStoreError

        try:
            for number in itertools.count():
                self._awaited = key = f"{self._inbox}/{number}"
                if (data := self._in.get(key)) == _END:
                    break
                self._in.delete_key(key)
                self._far.sendall(data.removeprefix(_MORE))
        except (RuntimeError, OSError) as error:
            self.problem = (
                f"it gave no sign of life for {self._patience:g} s"
                if isinstance(error, DistStoreError)
                else "torchrun's store is gone"
            )
        self._far.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Wait a little for the peer's own end, since the store may go with this process."""
        self.channel.socket.shutdown(socket.SHUT_WR)
        self._sender.join(5)
        self._receiver.join(5)
        if self._receiver.is_alive() and not self._sender.is_alive():
            with contextlib.suppress(RuntimeError):
                self._out.set(self._awaited, _END)
            self._receiver.join(1)
