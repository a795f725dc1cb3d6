"""`fsdp-conformance fuzz`: the generated clause, for as long as the user likes."""

from __future__ import annotations

import argparse
import math
import re
import secrets
import shlex
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import pytest

from fsdp_conformance.harness.cli.inner_run import passed_on, run_on_ranks
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import inert, printable
from fsdp_conformance.harness.search.engine import PLAN, Plan, Tally
from fsdp_conformance.harness.spec.clauses import SUITES
from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature
from fsdp_conformance.harness.spec.status import FAULTS, Status

_PROGRESS_SECONDS = 10


def duration(text: str) -> float:
    found = re.fullmatch(r"(\d+\.?\d*) ?(s|m|min|h)?", text.strip())
    seconds = float(found[1]) * {"s": 1, "m": 60, "h": 3600}[(found[2] or "s")[0]] if found else 0
    if not 0 < seconds < math.inf:
        raise argparse.ArgumentTypeError(f"expected a time such as 90s, 10m or 2h, got {text!r}")
    return seconds


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, got {text!r}")
    return int(text)


class _ListFeatures(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        width = max(map(len, ScenarioFeature))
        print("\n".join(f"{each:{width}}  {each.meaning}" for each in ScenarioFeature))
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--fsdp-impl", required=True, metavar="NAME", help="the library, as for `run`")
    add("--fsdp-option", action="append", metavar="KEY=VALUE", help="as for `run`")
    add("--time", type=duration, default=60.0, help="such as 90s, 10m or 2h; default 60s")
    add("--max-failures", type=_count, default=5, metavar="N", help="stop after N; default 5")
    add("--no-steer", action="store_true", help="do not steer around known deviations")
    add("--list-features", action=_ListFeatures, nargs=0, help="print what a deviation can `avoid`")
    add("--fsdp-seed", type=int, metavar="N", help="by default a new one, which is printed")
    add("--fsdp-world-size", type=_count, default=2, metavar="N", help="default 2")
    add("--fsdp-timeout", default="20", metavar="SECONDS", help="for each scenario; default 20")
    for name in ("device", "backend", "expect"):
        add(f"--fsdp-{name}", help="as for `run`")
    add("--fsdp-share-devices", action="store_true", help="as for `run`")


class _Fuzzer:
    """The plugin that sets the plan, and shows progress and failures as they come."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._output = sys.stdout  # pytest's own is turned away.
        self._start = self._shown = 0.0
        self._failures = 0
        self.tally = Tally()

    def pytest_configure(self, config: pytest.Config) -> None:
        options = self._options
        config.stash[PLAN] = Plan(
            seed=options.fsdp_seed,
            seconds=options.time,
            most_failures=options.max_failures,
            steer=not options.no_steer,
            watch=self._watch,
        )

    def _watch(self, tally: Tally) -> None:
        self.tally, now = tally, time.monotonic()
        if not self._start:
            self._start = self._shown = now
            if tally.avoided:
                self.say(f"avoiding, for known deviations: {', '.join(tally.avoided)}")
        for failure in tally.failures[self._failures :]:
            self._failures += 1
            outcome = failure.outcome
            title = f"failure {self._failures} ({outcome.status}): {outcome.summary}"
            command = shlex.join(["pytest", "test_found.py", *passed_on(self._options)])
            self.say(f"\n{title}\n\n{failure.advice}\n# {printable(command)}\n")
        if now - self._shown >= _PROGRESS_SECONDS:
            self._shown, doing = now, "; shrinking" * tally.shrinking
            progress = f"{now - self._start:.0f} of {self._options.time:g} s: {tally}{doing}"
            print(progress, file=sys.stderr, flush=True)

    def say(self, text: str) -> None:
        print(inert(text), file=self._output, flush=True)


def fuzz(options: argparse.Namespace) -> int:
    if options.fsdp_seed is None:
        options.fsdp_seed = secrets.randbelow(10**6)
    print(f"fuzzing with --fsdp-seed={options.fsdp_seed}", flush=True)
    fuzzer, file = _Fuzzer(options), Path(str(import_module(f"{SUITES}.test_generated").__file__))
    with tempfile.TemporaryDirectory(prefix="fsdp-fuzz-") as folder:
        try:
            report = run_on_ranks(file, passed_on(options), Path(folder), [fuzzer])
        except KeyboardInterrupt:
            print(f"interrupted: {fuzzer.tally}")
            raise
    (case,), library, tally = report.cases, report.implementation, fuzzer.tally
    for reason, count in tally.undecided.most_common():
        fuzzer.say(f"{count} showed nothing: {reason}")
    if not (case.status == Status.PASSED or case.status in FAULTS):
        fuzzer.say(f"{case.status}: {case.message}")
    elif tally.stopped:
        fuzzer.say(f"an error ended the search early: {tally.stopped}")
    fuzzer.say(f"{library.title} on {device_words(report.environment)}: {tally}")
    return 0 if case.status == Status.PASSED else 1
