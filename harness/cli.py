"""The `fsdp-conformance` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import pytest

from fsdp_conformance.harness.clauses import SUITES


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return int(pytest.main(["--pyargs", SUITES, *arguments[1:]]))
    parser = argparse.ArgumentParser(
        prog="fsdp-conformance", description="Check an FSDP library against the specification."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the suite; takes pytest's options, such as --fsdp-impl")
    parser.parse_args(arguments)
    return 0
