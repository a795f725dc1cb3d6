"""The report as lines for the terminal."""

from __future__ import annotations

import shlex
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable

from fsdp_conformance.harness.adapter.capabilities import CapabilityKind, select
from fsdp_conformance.harness.protocol.implementation import Implementation
from fsdp_conformance.harness.report.model import Environment, Report
from fsdp_conformance.harness.report.text import abridged, printable
from fsdp_conformance.harness.report.verdict import violations
from fsdp_conformance.harness.spec.clauses import area_order
from fsdp_conformance.harness.spec.status import Status

_MOST_NAMES, _FIRST_NAMES = 8, 2


def header(library: Implementation, environment: Environment) -> list[str]:
    sizes = ",".join(map(str, environment.world_sizes))
    sizes += f" on {environment.nodes} nodes" if environment.nodes > 1 else ""
    return [
        f"fsdp: {library.title}; world size {sizes}; seed {environment.seed}",
        f"fsdp: device {environment.device} over {environment.backend} "
        f"({environment.device_reason})",
        *(f"fsdp: {line}" for line in device_notes(environment)),
    ]


def device_notes(environment: Environment) -> list[str]:
    """How the devices were used, where that is not the plain way."""
    caching = ["sim counts bytes as CUDA's caching allocator would"] * environment.caching_allocator
    shared = _listed("shared devices", [environment.shared_devices])
    both = ["the world has gloo for CPU tensors as well"] * environment.cpu_backend
    return [*shared, *both, *caching, *_listed("device plug-in", [environment.device_plugin])]


def counts(report: Report) -> list[list[str]]:
    """Cases by area and status, under a heading."""
    areas: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for case in report.cases:
        areas[case.area][case.status] += 1
    total = sum(areas.values(), Counter())
    statuses = [each.value for each in Status if total[each] or each == Status.PASSED]
    rows = {area: areas[area] for area in sorted(areas, key=area_order)} | {"total": total}
    body = [[area, *(str(row[s] or "-") for s in statuses)] for area, row in rows.items()]
    return [["area", *statuses], *body]


def table(report: Report) -> list[str]:
    rows = counts(report)
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([area.ljust(first), *map(str.rjust, cells, widths)]) for area, *cells in rows]


def remarks(report: Report, brief: bool = False) -> list[str]:
    """What a reader must know beside the verdict. With `brief`, the longest lists are cut."""

    def names(title: str, items: Iterable[str]) -> list[str]:
        distinct = list(dict.fromkeys(items))
        if brief and len(distinct) > _MOST_NAMES:
            return [f"{title}: {abridged(distinct, _FIRST_NAMES)}; -v lists them"]
        return _listed(title, distinct, ", ")

    library, environment, cases = report.implementation, report.environment, report.cases
    fell_back = environment.device == "cpu" and environment.auto_device
    shims = list(library.shims)
    if brief and len(shims) > _MOST_NAMES:
        shims = [f"the adapter has {len(shims)}", "-v lists them"]
    return [
        *device_notes(environment),
        *_listed("running on cpu", [environment.device_reason] if fell_back else []),
        *_listed("capabilities not declared", missing_features(library), ", "),
        *_listed("waivers that loosen a bound", library.waivers, ", "),
        *_listed("gradients", ["summed over the ranks"] * (library.gradient_reduction == "sum")),
        *_listed("shims and settings", shims),
        *_listed(
            "cuda_on_sim", ["calls that name CUDA went to the simulator"] * library.cuda_on_sim
        ),
        *refusals(report),
        *names("generated scenarios avoided", (f for case in cases for f in case.avoided)),
        *_listed("not run", (case.message for case in cases if case.status == Status.NOT_RUN)),
        *_listed("known deviations that match no case", report.unmatched_deviations),
        *names("clauses not met", (str(case.clause) for case in violations(cases))),
        *_listed("incomplete", report.incomplete),
    ]


def missing_features(library: Implementation) -> list[str]:
    """To lack a trait or a waiver is no limit."""
    return select(CapabilityKind.FEATURE, library.undeclared)


def refusals(report: Report) -> list[str]:
    return _listed("refused", (f"{c.clause}: {c.message}" for c in report.cases if c.refused))


def _listed(title: str, items: Iterable[str], separator: str = "; ") -> list[str]:
    text = separator.join(dict.fromkeys(items))
    return [f"{title}: {text}"] if text else []


def wrapped(paragraphs: Iterable[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [printable(line) for each in paragraphs for line in wrapper.wrap(each)]


def run_lines(report: Report) -> list[str]:
    return [
        f"from {r.started} to {r.finished}: pytest {shlex.join(r.options)}" for r in report.runs
    ]


SIMULATED = "a simulated accelerator, not GPUs"


def device_words(environment: Environment) -> str:
    """So that a result on `sim` never reads as one on GPUs."""
    kinds = {"sim": SIMULATED, "cpu": "no accelerator"}
    kind = kinds.get(environment.device, f"{environment.hardware}, {environment.backend}")
    return f"{environment.device} ({kind}{', shared by ranks' * bool(environment.shared_devices)})"


def verdict_line(report: Report) -> str:
    library, where = report.implementation, device_words(report.environment)
    return printable(f"verdict: {report.verdict} on {where}: {library.title}")
