"""Exceptions that give a case a status other than `failed`, and the kinds of error.

Failure messages begin with these classes' full names, so this module cannot move.
"""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)


class Signal(Exception):
    """Base of the exceptions below. None of them ever counts as a library's own refusal."""


class Unsupported(Signal):
    """The case needs capabilities that the adapter does not declare."""

    def __init__(self, capabilities: Iterable[str]) -> None:
        self.capabilities = sorted(map(str, capabilities))
        super().__init__(f"the adapter does not declare {', '.join(self.capabilities)}")


class Refused(Signal):
    """Raised by an adapter, with the reason, for a combination of options that it cannot offer.

    The case is `unsupported` and the verdict lists the reason. Refusing a core case fails it.
    """


class NotRun(Signal):
    """The hardware cannot run the case. An adapter raises it on a device that its library lacks."""


class NotRunHere(NotRun):
    """One rank may find this by itself, and that ends the case on all."""


class HarnessError(Signal):
    """The test or the harness is at fault, so the case says nothing about the library."""


class ErrorKind(StrEnum):
    """What went wrong on a rank, as far as anything is decided by it."""

    OTHER = "other"
    MISMATCH = "mismatch"
    """Tensors differ from the expected ones."""
    ILL_CONDITIONED = "ill-conditioned"
    """Rounding alone would hide a fault."""
    HARNESS = "harness"
    """Any other `HarnessError`."""
    TOO_FEW_DEVICES = "too-few-devices"
    """The case has more ranks than the machine has devices for."""
    COMPILED = "compiled"
    """The case has to look into a forward that is compiled."""
    OWN_LOOP = "own-loop"
    """The case makes single calls, and the library runs only whole loops."""
    OUT_OF_MEMORY = "out-of-memory"
    """An allocation failed, or the process got the signal with which the kernel frees memory."""


def of_kind(kind: ErrorKind, error: Error) -> Error:
    """Mark an error. A subclass would change the first line of the failure's message."""
    vars(error)["fsdp_kind"] = kind
    return error


def kind_of(error: BaseException) -> ErrorKind:
    unmarked = ErrorKind.HARNESS if isinstance(error, HarnessError) else ErrorKind.OTHER
    return ErrorKind(vars(error).get("fsdp_kind", unmarked))
