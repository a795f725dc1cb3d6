"""The record of one collective, as ranks write it and the watchdog reads it."""

from __future__ import annotations

from typing import NamedTuple

POINT_TO_POINT = ("send", "recv")


class Collective(NamedTuple):
    """One call on a process group."""

    group: str
    """The group's name, which is the same on all its ranks."""
    ranks: tuple[int, ...]
    """The ranks that must take part; for `send` and `recv`, the sender and the receiver."""
    op: str
    """`all_gather`, `reduce_scatter`, `all_reduce`, `broadcast`, `barrier`, and so on."""
    numel: int
    """Elements of the whole: an all-gather's output, a reduce-scatter's input."""
    dtype: str
    """Such as `float32`."""
    nbytes: int
    detail: str
    """Anything else that the ranks must agree on, such as a broadcast's root."""
    site: str
    """The caller, and the innermost line outside torch."""

    @property
    def channel(self) -> str:
        """Calls on one channel must come in the same order on all of its ranks."""
        return f"{self.group}{list(self.ranks)}"

    @property
    def signature(self) -> str:
        """What must be equal on all ranks."""
        if self.op in POINT_TO_POINT:
            return f"message {self.numel} {self.dtype}"
        # Ranks may exchange parts of different sizes by design.
        numel = "" if self.op == "all_to_all" else self.numel
        return f"{self.op} {numel} {self.dtype} {self.detail}"

    def __str__(self) -> str:
        payload = f" of {self.numel} × {self.dtype}" if self.dtype else ""
        detail = f" ({self.detail})" if self.detail else ""
        return f"{self.op}{payload}{detail} at {self.site}"
