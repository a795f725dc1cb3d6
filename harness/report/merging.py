"""Join the reports of one run that was split over runners."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from fsdp_conformance.harness.report.judging import gaps_of, judged
from fsdp_conformance.harness.report.model import CaseRecord, Gap, Report, ReportError
from fsdp_conformance.harness.report.profiles import is_decisive
from fsdp_conformance.harness.report.selection import RequiredIn
from fsdp_conformance.harness.report.verifying import false_cases
from fsdp_conformance.harness.spec.status import GapKind, Status
from fsdp_conformance.harness.spec.versions import VERSIONS

T = TypeVar("T")

_WEIGHT = (
    *(Status.NOT_RUN, Status.SKIPPED, Status.UNSUPPORTED, Status.ERROR, Status.PASSED),
    *(Status.UNEXPECTED_PASS, Status.KNOWN_DEVIATION, Status.FAILED, Status.HUNG, Status.CRASHED),
)
"""Of two records of a case the later here stands: a result over none, and a fault over a pass."""


def _identity(report: Report) -> dict[str, object]:
    library, environment = report.implementation, report.environment
    return {
        "the suite's version": report.suite_version,
        "the specification": report.spec_version,
        "the library": library.title,
        "the adapter": library.adapter.rpartition(":")[2],  # Its path may differ by runner.
        "the capabilities": library.capabilities,
        "the reduction of gradients": library.gradient_reduction,
        "the baseline": report.baseline or "none",
        "the shims": (library.shims, library.cuda_on_sim),
        "the device": f"{environment.device} over {environment.backend}",
        "the CPU backend": environment.cpu_backend,
        "the device's plug-in": environment.device_plugin,
        "--fsdp-sim-allocator": "caching" if environment.caching_allocator else "exact",
        "torch": environment.torch,
        "the seed": environment.seed,
        "--fsdp-full-product": environment.full_product,
        "--fsdp-extended": environment.extended,
    }


def merge(named: Mapping[str, Report], required_in: RequiredIn) -> Report:
    (first_name, first), reports = next(iter(named.items())), list(named.values())
    for name, report in named.items():
        for (what, ours), theirs in zip(
            _identity(first).items(), _identity(report).values(), strict=True
        ):
            if ours != theirs:
                raise ReportError(
                    f"{first_name} and {name} are not parts of one run: they differ in {what} "
                    f"({ours} against {theirs})"
                )
    if first.spec_version not in VERSIONS:
        raise ReportError(
            f"the reports follow specification {first.spec_version}, and this release has "
            f"{', '.join(VERSIONS)}; merge them with release {first.suite_version}"
        )
    for name, report in named.items():
        for objection in false_cases(report, required_in(report)):
            raise ReportError(f"{name} is rejected: {objection}")
    settings = [report.environment for report in reports]
    environment = replace(
        first.environment,
        world_sizes=sorted({size for each in settings for size in each.world_sizes}),
        hardware="; ".join(_distinct(each.hardware for each in settings)),
        python="; ".join(_distinct(each.python for each in settings)),
        shared_devices="; ".join(filter(None, _distinct(e.shared_devices for e in settings))),
        nodes=max(each.nodes for each in settings),
    )
    records: dict[str, CaseRecord] = {}
    for case in (case for report in reports for case in report.cases):
        both = (records.get(case.id, case), case)
        records[case.id] = max(
            both, key=lambda each: (is_decisive(each), _WEIGHT.index(each.status))
        )
    required = required_in(replace(first, environment=environment))
    cases = [records[name] for name in _distinct([*required.clauses, *records]) if name in records]
    whole = replace(
        first,
        environment=environment,
        runs=_distinct(run for report in reports for run in report.runs),
        deviations=_distinct(entry for report in reports for entry in report.deviations),
        unmatched_deviations=_distinct(e for r in reports for e in r.unmatched_deviations),
        cases=cases,
    )
    missing = gaps_of(whole, required.having(list(records)))
    if absent := required.missing_from(records):
        causes = (gap for report in reports for gap in report.gaps if gap.kind == GapKind.ACCIDENT)
        lacking = f"no part has {len(absent)} of the cases, such as {absent[0]}"
        others = (gap for gap in missing if gap.kind != GapKind.FILTERED)
        missing = _distinct([*causes, Gap(GapKind.FILTERED, lacking), *others])
    inherited = [each for report in reports for each in report.findings if each.inherited]
    return judged(whole, required.selection, missing, inherited)


def _distinct(items: Iterable[T]) -> list[T]:
    return list({repr(item): item for item in items}.values())
