"""Lend pytest's terminal to a rank that has reached a breakpoint."""

from __future__ import annotations

import pytest

from fsdp_conformance.harness.controller.rank_handle import RankHandle
from fsdp_conformance.harness.protocol.messages.ranks import Terminal


def lend_terminal(config: pytest.Config, rank: RankHandle, granted: bool) -> None:
    if hasattr(config, "workerinput"):
        rank.send(Terminal(False, "a debugger needs the terminal, so run without -n"))
        return
    if not granted:
        rank.send(Terminal(False))
        return
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.suspend_global_capture(in_=True)
    print(f"\nfsdp: rank {rank.number} is in the debugger; the deadline is off", flush=True)
    rank.send(Terminal(True), [0, 1])
    if capture:
        capture.resume_global_capture()
