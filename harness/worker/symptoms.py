"""Tell from an exception how a case went wrong, and where."""

from __future__ import annotations

import traceback
from collections.abc import Set as AbstractSet
from types import FrameType

import pytest

from fsdp_conformance.harness.signals import ErrorKind, kind_of
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.spec.clauses import SUITES
from fsdp_conformance.harness.spec.effects import Effect, marked_effect

_CHECKS = (SUITES, "fsdp_conformance.harness.testing", "fsdp_conformance.harness.probes")
_RUNNERS = ("_pytest", "unittest", "expecttest", "contextlib")
_COMPARISONS = ("assert_close", "assert_same_tensors", "assert_identical", "check", "_compare")
"""Many checks end in these, so their callers tell more."""


def symptom(
    item: pytest.Item, error: BaseException, circumstances: AbstractSet[Circumstance]
) -> tuple[Effect, str]:
    """The effect, and the site: the check that failed, or the error and the function it is from."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__) if _tells(frame)]
    if not frames:
        return Effect.EXCEPTION, type(error).__name__
    function, module = frames[-1].f_code.co_qualname, _module(frames[-1])
    in_test = module.startswith(_CHECKS) or frames[-1].f_code.co_filename == str(item.path)
    if kind_of(error) == ErrorKind.MISMATCH:
        loaded = Circumstance.LOADING in circumstances
        return Effect.LOST_STATE if loaded else Effect.WRONG_RESULT, function
    if not (in_test and isinstance(error, AssertionError | pytest.fail.Exception)):
        in_engine = module.startswith("torch.autograd")  # Any operator of backward raises there.
        return Effect.EXCEPTION, "" if in_engine else f"{type(error).__name__} in {function}"
    mark = item.get_closest_marker("fsdp_clause")
    return marked_effect(error) or (mark.args[0].effect if mark else Effect.WRONG_RESULT), function


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _tells(frame: FrameType) -> bool:
    compares = _module(frame).startswith(_CHECKS) and frame.f_code.co_name in _COMPARISONS
    return not (compares or _module(frame).startswith(_RUNNERS))
