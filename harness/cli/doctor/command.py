"""The command: its options, and the order of its checks."""

from __future__ import annotations

import argparse
import inspect
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli.doctor import machine, on_ranks
from fsdp_conformance.harness.cli.doctor.checks import Check
from fsdp_conformance.harness.cli.inner_run import passed_on, run_on_ranks
from fsdp_conformance.harness.devices.registry import DeviceError
from fsdp_conformance.harness.protocol.target import SHARE
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.summary import device_notes, device_words
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.status import Status
from fsdp_conformance.harness.worker.hardware import survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--fsdp-impl", metavar="NAME", help="an adapter, as for `run`; without it, only the machine"
    )
    add("--fsdp-option", action="append", metavar="KEY=VALUE", help="as for `run`")
    add("--fsdp-world-size", type=int, default=2, metavar="N", help="default 2")
    for name in ("device", "backend", "timeout"):
        add(f"--fsdp-{name}", help="as for `run`")
    add("--fsdp-share-devices", action="store_true", help="as for `run`")


def doctor(options: argparse.Namespace) -> int:
    for check in _checks(options):
        print(check, flush=True)
        if check.grade == "FAIL":  # Each check stands on those before it.
            return 1
    if options.fsdp_impl:
        print(f"Next: {shlex.join(['fsdp-conformance', 'run', *passed_on(options)])}")
    else:
        print("The machine is ready. To check an adapter too, add --fsdp-impl.")
    return 0


def _checks(options: argparse.Namespace) -> Iterator[Check]:
    try:
        found, ranks = survey((options.fsdp_device or "auto").lower()), options.fsdp_world_size
    except DeviceError as error:
        yield Check("FAIL", "devices", str(error))
        return
    yield from machine.examine(found, ranks)
    own_choice = options.fsdp_share_devices or options.fsdp_backend
    wants_gpu = options.fsdp_device in (None, "auto", found.accelerator)
    if (
        found.can_share
        and len(found.inventory.names) < max(ranks, 4)
        and wants_gpu
        and not own_choice
    ):
        yield _try_sharing(options, max(ranks, len(found.inventory.names) + 1))
    arguments, subject = passed_on(options), "ranks"
    try:
        report = _all_reduce(arguments)
        environment = report.environment
        where = f"{ranks} on {device_words(environment)} ({environment.device_reason})"
        where = "\n".join([where, *device_notes(environment)])
        yield Check("note" if environment.device == "cpu" else "ok", subject, where)
        yield from map(_check, report.cases)
        if options.fsdp_impl:
            subject = "adapter"
            report = _run([*arguments, "-k", "not all_reduce"])
            library = report.implementation
            declared = f"{len(library.capabilities)} capabilities declared"
            yield Check("ok", subject, f"{library.title} loads; {declared}")
            doubt = _doubt_about_sharding(report)
            idle = (ErrorKind.OWN_LOOP, ErrorKind.COMPILED)
            asked = [c for c in report.cases if not (c.undeclared or c.error_kind in idle)]
            for check in map(_check, asked):
                yield doubt if doubt and doubt.subject == check.subject else check
    except pytest.UsageError as error:
        yield Check("FAIL", subject, str(error))


def _try_sharing(options: argparse.Namespace, ranks: int) -> Check:
    """The user has not asked for it, so a failure stops nothing."""
    try:
        (case,) = _all_reduce([*passed_on(options), SHARE, f"--fsdp-world-size={ranks}"]).cases
        works, problem = case.status == Status.PASSED, case.message
    except pytest.UsageError as error:
        works, problem = False, str(error)
    if works:
        return Check("ok", "sharing", f"{ranks} ranks run here over NCCL with {SHARE}")
    return Check("note", "sharing", f"{SHARE} does not work here: {problem}")


def _all_reduce(arguments: list[str]) -> Report:
    arguments = [each for each in arguments if not each.startswith("--fsdp-option=")]
    return _run([*arguments, f"--fsdp-impl={on_ranks.__name__}:NoLibrary", "-k", "all_reduce"])


def _run(arguments: list[str]) -> Report:
    with tempfile.TemporaryDirectory(prefix="fsdp-doctor-") as folder:
        return run_on_ranks(Path(on_ranks.__file__), [*arguments, "-x"], Path(folder))


def _check(case: CaseRecord) -> Check:
    test = getattr(on_ranks, case.id.rpartition("::")[2].partition("[")[0])
    subject, _, fix = str(inspect.getdoc(test)).partition("\n\n")
    if case.status == Status.PASSED:
        return Check("ok", subject, "works")
    if case.status == Status.NOT_RUN:
        fix = f"choose another device or fewer ranks, or pass {SHARE}."
    return Check("note" if case.status == Status.SKIPPED else "FAIL", subject, case.message, fix)


def _doubt_about_sharding(report: Report) -> Check | None:
    """`shard` may have returned without doing anything."""
    for case in report.cases:
        traffic = [each for each in case.measurements if each.series == on_ranks.TRAFFIC]
        sent = {each.label for each in traffic if each.bytes}
        if not traffic or case.world_size == 1 or "gathered" in sent:
            continue
        if sent:
            return Check("note", "shard", "no parameters were gathered, so they may not be sharded")
        text = "no collective ran in forward or backward"
        if case.status == Status.PASSED:
            return Check("note", "shard", f"{text}; the suite cannot see how the ranks communicate")
        fix = "check that `shard` returns the library's model, and that it uses `recipe.group`."
        return Check("FAIL", "shard", f"{text}, so the library has not sharded the model", fix)
    return None
