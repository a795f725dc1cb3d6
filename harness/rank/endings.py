"""Turn an exception on a rank into text and a status. Nothing is pickled."""

from __future__ import annotations

import os
import time
import traceback
from types import FrameType

import pytest

from fsdp_conformance.harness import memory_faults
from fsdp_conformance.harness.messages import Ended
from fsdp_conformance.harness.signals import HarnessError, NotRun, NotRunHere, Refused, Unsupported
from fsdp_conformance.harness.status import Status

_MOST_TEXT = 20_000
_RUNNERS = tuple(f"{os.sep}{name}{os.sep}" for name in ("_pytest", "pluggy", "unittest"))


def of_test(item: pytest.Item, error: BaseException, phase: str) -> Ended:
    if isinstance(error, Unsupported | Refused):
        return Ended(Status.UNSUPPORTED, str(error), refused=isinstance(error, Refused))
    if isinstance(error, NotRun):
        return of_machine(error)
    if isinstance(error, pytest.FixtureLookupError):
        return Ended(Status.ERROR, f"fixture {error.argname!r} was not found on the rank")
    named = tuple(filter(None, (mark.kwargs.get("raises") for mark in item.iter_markers("xfail"))))
    expected = isinstance(error, (pytest.xfail.Exception, *named))
    ours = isinstance(error, HarnessError) or phase == "setup"
    return _ended(Status.ERROR if ours else Status.FAILED, error, expected)


def of_machine(error: NotRun) -> Ended:
    for_all = isinstance(error, NotRunHere)
    return Ended(Status.NOT_RUN, str(error), when=time.monotonic(), for_all=for_all)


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
        last, (kind, *notes) = described.stack[-1], summary.split("\n")
        summary = "\n".join([f"{kind} at {os.path.basename(last.filename)}: {last.line}", *notes])
    text = "".join(described.format()).strip()
    return Ended(status, _bounded(summary), _bounded(text), when, expected=expected)


def _hidden(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return any(runner in path for runner in _RUNNERS) or "__tracebackhide__" in frame.f_locals


def _bounded(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MOST_TEXT:
        return text
    half = _MOST_TEXT // 2
    return f"{text[:half]}\n[{len(text) - _MOST_TEXT} characters left out]\n{text[-half:]}"
