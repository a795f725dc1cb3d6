"""All commands but `run`, which is pytest's."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import pytest

from fsdp_conformance.harness.cli import first_look, fuzz, new_adapter, reference, reports
from fsdp_conformance.harness.cli.doctor import command as doctor
from fsdp_conformance.harness.cli.explain import command as explain
from fsdp_conformance.harness.devices.registry import DeviceError
from fsdp_conformance.harness.report import specification
from fsdp_conformance.harness.report.model import ReportError
from fsdp_conformance.harness.report.text import inert
from fsdp_conformance.harness.spec.versions import LATEST, VERSIONS


def dispatch(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    try:
        return int(options.command(options))
    except (ReportError, DeviceError, OSError, pytest.UsageError) as error:
        print(inert(f"fsdp-conformance: {error}"), file=sys.stderr)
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
    spec.add_argument("--fsdp-spec", choices=VERSIONS, default=LATEST, help="its version")
    spec.set_defaults(command=lambda given: reports.show(specification.render(given.fsdp_spec)))

    page = commands.add_parser("reference", help="print the adapter's interface as Markdown")
    page.set_defaults(command=lambda _: reports.show(reference.render()))

    for name, text, add_arguments, command in (
        ("new-adapter", "write a starting adapter", new_adapter.add_arguments, new_adapter.write),
        ("doctor", "check the machine and an adapter", doctor.add_arguments, doctor.doctor),
        ("first-look", "try new hardware", first_look.add_arguments, first_look.first_look),
        ("fuzz", "search for faults with generated scenarios", fuzz.add_arguments, fuzz.fuzz),
        ("explain", "say where your model's memory goes", explain.add_arguments, explain.explain),
    ):
        add_arguments(added := commands.add_parser(name, help=text))
        added.set_defaults(command=command)
    reports.add_commands(commands)
    return parser
