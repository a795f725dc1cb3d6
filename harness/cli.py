"""The `fsdp-conformance` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import pytest

from fsdp_conformance.harness import specification, starter
from fsdp_conformance.harness.clauses import SUITES
from fsdp_conformance.harness.doctor import command as doctor
from fsdp_conformance.harness.explain import command as explain
from fsdp_conformance.harness.report import markdown
from fsdp_conformance.harness.report.drafting import draft
from fsdp_conformance.harness.report.model import Report, ReportError
from fsdp_conformance.harness.search import command as fuzz


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments[:1] == ["run"]:
        return int(pytest.main(["--pyargs", SUITES, *arguments[1:]]))
    options = _parser().parse_args(arguments)
    try:
        return int(options.command(options))
    except (ReportError, OSError, pytest.UsageError) as error:
        print(f"fsdp-conformance: {error}", file=sys.stderr)
        return pytest.ExitCode.USAGE_ERROR
    except KeyboardInterrupt:
        return pytest.ExitCode.INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fsdp-conformance", description="Check an FSDP library against the specification."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("run", help="run the suite; takes pytest's options, such as --fsdp-impl")

    spec = commands.add_parser("spec", help="print the specification as Markdown")
    spec.set_defaults(command=_print_specification)

    expect = commands.add_parser("draft-expect", help="draft known deviations from a report")
    expect.add_argument("report", type=Path, help="a file written by --fsdp-report")
    expect.add_argument("-o", "--output", type=Path, help="a new file; by default it is printed")
    expect.set_defaults(command=_draft_expect)

    results = commands.add_parser("results", help="print areas against reports as Markdown")
    results.add_argument("reports", nargs="+", type=Path, help="files written by --fsdp-report")
    results.set_defaults(command=_print_results)

    for name, text, add_arguments, command in (
        ("new-adapter", "write a starting adapter", starter.add_arguments, starter.new_adapter),
        ("doctor", "check the machine and an adapter", doctor.add_arguments, doctor.doctor),
        ("fuzz", "search for faults with generated scenarios", fuzz.add_arguments, fuzz.fuzz),
        ("explain", "say where your model's memory goes", explain.add_arguments, explain.explain),
    ):
        add_arguments(added := commands.add_parser(name, help=text))
        added.set_defaults(command=command)
    return parser


def _print_results(options: argparse.Namespace) -> int:
    sys.stdout.buffer.write(markdown.results([*map(Report.read, options.reports)]).encode())
    return 0


def _print_specification(_: argparse.Namespace) -> int:
    sys.stdout.buffer.write(specification.render().encode())
    return 0


def _draft_expect(options: argparse.Namespace) -> int:
    text = draft(Report.read(options.report)).encode()
    if options.output is None:
        sys.stdout.buffer.write(text)
    elif options.output.exists():
        raise FileExistsError(f"{options.output} exists, and its reasons would be lost")
    else:
        options.output.write_bytes(text)
    return 0
