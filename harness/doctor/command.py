"""The command: its options, and the order of its checks."""

from __future__ import annotations

import argparse
import inspect
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from fsdp_conformance.harness import devices
from fsdp_conformance.harness.doctor import machine, on_ranks
from fsdp_conformance.harness.doctor.findings import Finding
from fsdp_conformance.harness.inner_run import passed_on, run_on_ranks
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.status import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--fsdp-impl", metavar="NAME", help="an adapter, as for `run`; without it, only the machine"
    )
    add("--fsdp-world-size", type=int, default=2, metavar="N", help="default 2")
    for name in ("device", "backend", "timeout"):
        add(f"--fsdp-{name}", help="as for `run`")


def doctor(options: argparse.Namespace) -> int:
    for finding in _findings(options):
        print(finding, flush=True)
        if finding.grade == "FAIL":  # Each check stands on those before it.
            return 1
    if options.fsdp_impl:
        print(f"Next: {shlex.join(['fsdp-conformance', 'run', *passed_on(options)])}")
    else:
        print("The machine is ready. To check an adapter too, add --fsdp-impl.")
    return 0


def _findings(options: argparse.Namespace) -> Iterator[Finding]:
    yield from machine.examine(devices.survey(), options.fsdp_world_size)
    arguments, subject = passed_on(options), "ranks"
    try:
        report = _run(
            [*arguments, f"--fsdp-impl={on_ranks.__name__}:NoLibrary", "-k", "all_reduce"]
        )
        environment, ranks = report.environment, options.fsdp_world_size
        where = f"{ranks} on {device_words(environment)} ({environment.device_reason})"
        yield Finding("note" if environment.device == "cpu" else "ok", subject, where)
        yield from map(_finding, report.cases)
        if options.fsdp_impl:
            subject = "adapter"
            report = _run([*arguments, "-k", "not all_reduce"])
            library = report.implementation
            declared = f"{len(library.capabilities)} capabilities declared"
            yield Finding("ok", subject, f"{library.name} {library.version} loads; {declared}")
            yield from map(_finding, report.cases)
    except pytest.UsageError as error:
        yield Finding("FAIL", subject, str(error))


def _run(arguments: list[str]) -> Report:
    with tempfile.TemporaryDirectory(prefix="fsdp-doctor-") as folder:
        return run_on_ranks(Path(on_ranks.__file__), [*arguments, "-x"], Path(folder))


def _finding(case: CaseRecord) -> Finding:
    test = getattr(on_ranks, case.id.rpartition("::")[2].partition("[")[0])
    subject, _, fix = str(inspect.getdoc(test)).partition("\n\n")
    if case.status == Status.PASSED:
        return Finding("ok", subject, "works")
    if case.status == Status.NOT_RUN:
        fix = "choose another device, or fewer ranks."
    return Finding("note" if case.status == Status.SKIPPED else "FAIL", subject, case.message, fix)
