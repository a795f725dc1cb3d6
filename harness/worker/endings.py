"""Turn an exception on a rank into a status, fields and text. Nothing is pickled.

torch and its backends tell some errors apart by their words alone. Those are read here, once.
"""

from __future__ import annotations

import os
import re
import time
import traceback
from collections.abc import Set as AbstractSet
from types import FrameType

import pytest
import torch
from msgspec.structs import replace

from fsdp_conformance.harness.protocol.messages.ranks import Ended
from fsdp_conformance.harness.signals import (
    ErrorKind,
    HarnessError,
    NotRun,
    NotRunHere,
    Refused,
    Unsupported,
    kind_of,
)
from fsdp_conformance.harness.spec import memory_faults
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.spec.status import Status
from fsdp_conformance.harness.worker.symptoms import symptom

_MOST_TEXT = 20_000
_RUNNERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "unittest"))
_PEER_LOST = re.compile(
    r"Connection (reset|closed) by (remote )?peer|Broken pipe|Socket closed"
    r"|ncclRemoteError|remote process exited"
)
_NO_HOST_MEMORY = "can't allocate"


def of_test(
    item: pytest.Item, error: BaseException, phase: str, circumstances: AbstractSet[Circumstance]
) -> Ended:
    if isinstance(error, Unsupported):
        return Ended(Status.UNSUPPORTED, str(error), undeclared=error.capabilities)
    if isinstance(error, Refused):
        return Ended(Status.UNSUPPORTED, str(error), refused=True)
    if isinstance(error, NotRun):
        return of_machine(error)
    if isinstance(error, pytest.FixtureLookupError):
        return Ended(Status.ERROR, f"fixture {error.argname!r} was not found on the rank")
    named = tuple(filter(None, (mark.kwargs.get("raises") for mark in item.iter_markers("xfail"))))
    expected = isinstance(error, (pytest.xfail.Exception, *named))
    if isinstance(error, HarnessError) or phase == "setup":
        return _ended(Status.ERROR, error, expected)
    effect, site = symptom(item, error, circumstances)
    return replace(_ended(Status.FAILED, error, expected), effect=effect, site=site)


def of_machine(error: NotRun) -> Ended:
    for_all = isinstance(error, NotRunHere)
    return Ended(
        Status.NOT_RUN, str(error), when=time.monotonic(), kind=kind_of(error), for_all=for_all
    )


def of_harness(error: BaseException) -> Ended:
    return _ended(Status.ERROR, error, expected=False)


def of_reset(error: BaseException) -> Ended:
    """A GPU may report a kernel's fault only when the rank waits for it, after the case."""
    status = Status.FAILED if memory_faults.reported_in(str(error)) else Status.ERROR
    return _ended(status, error, expected=False)


def _ended(status: Status, error: BaseException, expected: bool) -> Ended:
    when = time.monotonic()
    described = traceback.TracebackException.from_exception(error)
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    described.stack[:] = [
        line for line, frame in zip(described.stack, frames, strict=False) if not _hidden(frame)
    ]
    summary = "".join(described.format_exception_only()).strip()
    if not str(error) and described.stack:  # A bare `assert` says nothing by itself.
        last, (name, *notes) = described.stack[-1], summary.split("\n")
        summary = "\n".join([f"{name} at {os.path.basename(last.filename)}: {last.line}", *notes])
    text = "".join(described.format()).strip()
    return Ended(
        *(status, _bounded(summary), _bounded(text), when),
        kind=_kind(error),
        expected=expected,
        peer_lost=_PEER_LOST.search(summary) is not None,
        memory_fault=bool(memory_faults.reported_in(text)),
        lines=[frame.lineno or 0 for frame in described.stack],
    )


def _kind(error: BaseException) -> ErrorKind:
    on_host = isinstance(error, RuntimeError) and _NO_HOST_MEMORY in str(error)
    no_memory = on_host or isinstance(error, torch.OutOfMemoryError)
    return ErrorKind.OUT_OF_MEMORY if no_memory else kind_of(error)


def _hidden(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return any(runner in path for runner in _RUNNERS) or "__tracebackhide__" in frame.f_locals


def _bounded(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MOST_TEXT:
        return text
    half = _MOST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MOST_TEXT} characters left out]\n{text[-half:]}"
