"""The `fsdp-conformance` command."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import pytest

from fsdp_conformance.harness.protocol.processes import with_options
from fsdp_conformance.harness.spec.clauses import SUITES
from fsdp_conformance.harness.spec.warning_filters import without_errors

LOAD_PLUGINS = ("-p", f"{__name__}.load_plugins")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return int(pytest.main(with_options(["--pyargs", SUITES, *arguments[1:]], *LOAD_PLUGINS)))
    with without_errors():
        # Only now: these import torch, which `run` does beside the fork server's own import.
        from fsdp_conformance.harness.cli.parser import dispatch

        return dispatch(arguments)
