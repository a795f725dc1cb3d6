"""The `fsdp-conformance` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import pytest

from fsdp_conformance.harness.spec.clauses import SUITES


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return int(pytest.main(["--pyargs", SUITES, *arguments[1:]]))
    # Only now: these import torch, which `run` does beside the fork server's own import.
    from fsdp_conformance.harness.cli.parser import dispatch

    return dispatch(arguments)
