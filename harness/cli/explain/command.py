"""The command: its options, running the ranks, and the text that it prints."""

from __future__ import annotations

import argparse
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli.explain.causes import Cause, causes, policy_cause
from fsdp_conformance.harness.cli.explain.chart import chart
from fsdp_conformance.harness.cli.explain.data import FOLDER, Request, Survey, Usage, in_bytes
from fsdp_conformance.harness.cli.inner_run import passed_on, run_on_ranks
from fsdp_conformance.harness.plugin.options import require_writable
from fsdp_conformance.harness.report.model import CaseRecord, Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import inert
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.status import Status

_STAGES = ("building the model", "measuring DDP", "measuring the library", "comparing with float64")
_ROWS = {
    "parameters": "parameters",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "gathered": "gathered units",
    "activations": "activations",
    "peak": "peak of a step",
    "start_up": "peak at start-up",
}


def _count(text: str) -> int:
    if not text.replace("_", "").isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _items(text: str) -> list[str]:
    if items := text.replace(",", " ").split():
        return items
    raise argparse.ArgumentTypeError("expected a list, separated by commas")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("factory", help="module:function or file.py:function, which returns (model, batch)")
    add("--fsdp-impl", required=True, metavar="NAME", help="the library, as for `run`")
    add("--fsdp-option", action="append", metavar="KEY=VALUE", help="as for `run`")
    add("--fsdp-world-size", "--world-size", type=_count, default=2, metavar="N", help="default 2")
    for name in ("device", "backend", "seed"):
        add(f"--fsdp-{name}", help="as for `run`")
    add("--fsdp-share-devices", action="store_true", help="as for `run`")
    add("--fsdp-timeout", default="1800", metavar="SECONDS", help="for each stage (default 1800)")
    wrap = parser.add_mutually_exclusive_group().add_argument
    wrap("--wrap-class", type=_items, action="extend", metavar="NAME,...", help="units, by class")
    wrap("--wrap-size", type=_count, metavar="ELEMENTS", help="units, by their least size")
    add("--strategy", choices=["full", "grad-op", "none"], default="full")
    add("--precision", choices=["fp32", "bf16", "fp16", "true-bf16"], default="fp32")
    add("--optimizer", choices=["adam", "adamw", "momentum", "sgd"], default="adam")
    add("--accumulate", type=_count, default=1, metavar="N", help="backward passes in a step")
    add("--no-sync", action="store_true", help="run all but the last of them under no_sync")
    add("--project", type=lambda text: [*map(_count, _items(text))], metavar="N,...",
        help="world sizes to project to (default: 2, 4 and 32 times the measured one)")  # fmt: skip
    add(
        "--chart",
        type=lambda text: Path(text).expanduser(),
        metavar="FILE.svg",
        help="draw memory over one step",
    )


class _Progress:
    """A pytest plugin that says what the ranks are doing."""

    def __init__(self, request: Request, folder: Path) -> None:
        self._request, self._folder = request, folder
        self._stages = enumerate(_STAGES, 1)

    def pytest_runtest_logstart(self) -> None:
        number, stage = next(self._stages)
        if number == 2 and (
            cause := policy_cause(self._request, Survey.load(self._folder / "survey.json"))
        ):
            print(inert(f"warning: {cause.finding} {cause.change}"), file=sys.stderr)
        print(f"[{number}/{len(_STAGES)}] {stage}", file=sys.stderr, flush=True)


def _run_ranks(options: argparse.Namespace, request: Request, folder: Path) -> Report:
    request.save(folder / "request.json")
    file, plugins = Path(__file__).with_name("on_ranks.py"), [_Progress(request, folder)]
    return run_on_ranks(file, [*passed_on(options), "-x"], folder, plugins, {FOLDER: str(folder)})


def explain(options: argparse.Namespace) -> int:
    if not all(options.factory.rpartition(":")):
        raise pytest.UsageError(f"a factory is module:function, not {options.factory!r}")
    if options.no_sync and options.accumulate < 2:
        raise pytest.UsageError("--no-sync needs --accumulate of 2 or more")
    if options.chart and options.chart.suffix.lower() != ".svg":
        raise pytest.UsageError(f"--chart writes SVG, so {options.chart} must end in .svg")
    if options.chart:
        require_writable("--chart", options.chart)
    request = Request(
        options.factory, options.fsdp_world_size, options.wrap_class or [], options.wrap_size,
        options.strategy, options.precision, options.optimizer, options.accumulate, options.no_sync,
    )  # fmt: skip
    with tempfile.TemporaryDirectory(prefix="fsdp-explain-") as name:
        folder = Path(name)
        report = _run_ranks(options, request, folder)
        for stage, case in zip(_STAGES[:-1], report.cases, strict=False):
            if case.status != Status.PASSED:
                raise pytest.UsageError(_stopped(stage, case))
        survey = Survey.load(folder / "survey.json")
        usage, ddp = (Usage.load(folder / f"{which}.json") for which in ("library", "ddp"))
    library, training = report.implementation.name, report.cases[-1]
    where = f"{request.world_size} ranks of {device_words(report.environment)}"
    found = list(causes(request, survey, usage, ddp))
    first = [found.pop(0)] if policy_cause(request, survey) else []
    sizes = options.project or [factor * request.world_size for factor in (2, 4, 32)]
    sections = [
        *map(_cause, first),
        f"{request.factory}: {survey.elements:,} parameters in {survey.dtype}, "
        f"{survey.units} inner units\n{library} {report.implementation.version} on {where}",
        _training(training),
        "\n".join(_table(library, usage, ddp, request.world_size, sizes)),
        *(map(_cause, found) if found or first else ["No known cause of a poor saving applies."]),
    ]
    print(inert("\n\n".join(sections)))
    if options.chart:
        drawing = chart(f"Bytes allocated, on {where}", {library: usage, "DDP": ddp})
        options.chart.write_text(drawing, encoding="utf-8")
    return int(training.status != Status.PASSED)


def _stopped(stage: str, case: CaseRecord) -> str:
    first, _, details = case.message.partition("\n\n")
    if case.error_kind in (ErrorKind.HARNESS, ErrorKind.ILL_CONDITIONED):
        return first.partition("HarnessError: ")[2]
    scarce = case.error_kind == ErrorKind.OUT_OF_MEMORY
    cause = "the model is too large for this machine: " if scarce else ""
    if not scarce and stage == _STAGES[1] and case.status == Status.FAILED:
        cause = "the model fails on its batch before anything is sharded: "
    return f"{cause}{stage} stopped ({case.status}): {first}\n\n{details}".strip()


def _training(case: CaseRecord) -> str:
    if case.status == Status.PASSED:
        return "It trains like the unsharded model: the loss, the gradients and one step match."
    first = case.message.partition("\n\n")[0]
    if case.error_kind == ErrorKind.MISMATCH:
        return f"It does NOT train like the unsharded model. {first}"
    return f"It could NOT be compared with the unsharded model. {first}"


def _table(library: str, usage: Usage, ddp: Usage, ranks: int, sizes: list[int]) -> Iterator[str]:
    def row(title: str, ours: str, theirs: str) -> str:
        return f"{title:34}{ours:>{max(12, len(library))}}{theirs:>12}"

    yield row("bytes on the fullest rank", library, "DDP")
    for field, title in _ROWS.items():
        yield row(title, in_bytes(getattr(usage, field)), in_bytes(getattr(ddp, field)))
    for size in sizes if ranks > 1 else ():
        projected = in_bytes(usage.projected_peak(ranks, size))
        yield row(f"peak on {size} ranks (projected)", projected, in_bytes(ddp.peak))


def _cause(cause: Cause) -> str:
    wrapper = textwrap.TextWrapper(100, subsequent_indent="  ", break_on_hyphens=False)
    return f"{wrapper.fill(f'[{cause.name}] {cause.finding}')}\n{wrapper.fill(f'  {cause.change}')}"
