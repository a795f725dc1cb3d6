"""Under EXPECTTEST_ACCEPT, note snapshots instead of rewriting the source on every rank."""

from __future__ import annotations

import os
import sys
from typing import Any

import expecttest

_seen: list[tuple[str, int, str, bool]] = []


def install() -> None:
    compare = expecttest.assert_expected_inline

    def assert_expected_inline(actual: str, expect: str, skip: int = 0, **options: Any) -> None:
        __tracebackhide__ = True
        if not os.getenv("EXPECTTEST_ACCEPT"):
            compare(actual, expect, skip + 1, **options)
            return
        if filters := options.get("expect_filters"):
            actual = expecttest.replace_many(filters, actual)
        caller = sys._getframe(1 + skip)
        at = options.get("pos") or expecttest.PositionInfo(
            caller.f_code.co_filename, caller.f_lineno
        )
        _seen.append((at.filename, at.lineno, actual, actual != expect))

    expecttest.assert_expected_inline = assert_expected_inline


def take() -> list[tuple[str, int, str, bool]]:
    taken = list(dict.fromkeys(_seen))
    _seen.clear()
    return taken
