"""A rank's output, bounded however much it writes."""

from __future__ import annotations

import os

_KEPT = 16_000
"""Bytes kept of the start, and again of the end."""


class Output:
    def __init__(self) -> None:
        self._head = self._tail = b""
        self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = _KEPT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-_KEPT:]

    def take(self) -> str:
        """The text since the last call."""
        lost = self._total - len(self._head) - len(self._tail)
        gap = f"\n[{lost} bytes left out]\n".encode() if lost else b""
        text = (self._head + gap + self._tail).decode(errors="replace")
        self._head, self._tail, self._total = b"", b"", 0
        return text


class Pipe(Output):
    """The reading end of a rank's standard output or error."""

    def __init__(self) -> None:
        super().__init__()
        self.descriptor, self.rank_end = os.pipe()
        os.set_blocking(self.descriptor, False)

    def read(self) -> bool:
        """Take in what has arrived. False means that the rank has closed its end."""
        try:
            data = os.read(self.descriptor, 1 << 20)
        except BlockingIOError:
            return True
        self.add(data)
        return bool(data)

    def take(self) -> str:
        self.read()
        return super().take()
