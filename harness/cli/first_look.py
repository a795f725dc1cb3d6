"""`fsdp-conformance first-look`: the doctor and a sample of every area, within a time limit."""

from __future__ import annotations

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli.fuzz import duration
from fsdp_conformance.harness.cli.inner_run import NO_SETTINGS, passed_on
from fsdp_conformance.harness.protocol.processes import die_with_parent
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.report.summary import device_words
from fsdp_conformance.harness.report.text import inert
from fsdp_conformance.harness.spec.status import RED
from fsdp_conformance.harness.worker.hardware import survey

LIBRARIES = ("torch", "torch-fsdp2")
SAMPLES = {
    # What `sim` can only imitate: NCCL, the allocator, streams, pinned memory and device faults.
    "device": (
        *("train.gradient_mean", "memory.at_rest", "memory.peaks", "memory.offload"),
        *("memory.steady", "memory.below_ddp", "wrap.memory_divided", "comm.full"),
        *("stream.training", "stream.offload", "stream.own_stream"),
        *("train.hidden_value[without-output-full-w2]", "state.sharded_model_only"),
    ),
    # New groups, a larger world, and kernels that round in their own way.
    "groups": (
        *("wrap.subgroup", "hybrid.layout", "hybrid.clip", "comm.hybrid", "stream.hybrid"),
        *("precision.autocast", "precision.loss_scaling", "precision.running_statistics"),
        *("precision.training[bf16-same-full-resident-adam-w2]", "init.random"),
        *("device.id_beats_current", "device.moves_inputs"),
        *("parallel.tensor[even-sequence-w4]", "parallel.experts[uneven-two-shards-w4]"),
        *("parallel.pipeline[1f1b-nested-w4]", "parallel.context[halves-w4]"),
    ),
    "rest": (
        *("accumulate.sums", "clip.below_limit", "ignored.contains_unit", "rewrap.trains_on"),
        *("summon.scope", "summon.writeback_from_cpu", "sync.within_group", "sync.off_by_default"),
        *("state.roll_back", "train.checkpointing", "generated.scenarios"),
        *("call.generation", "module.randomness", "optim.schedules", "finetune.mixed_dtypes"),
        *("optim.implementations[fused-plain-w2]", "scale.sizes[large-w2]", "memory.host"),
        *("compile.training[plain-units-w2]", "subclass.packed[fp32-w2]", "subclass.streams"),
        "loop.true_precision",
    ),
}
"""The riskiest first."""
_TO_STOP = 15
"""Seconds for a run that is cut off to write its report."""


@dataclass(frozen=True)
class _Step:
    name: str
    arguments: list[str]
    report: Path | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--output", type=Path, default=Path("first-look"), metavar="FOLDER", help="a new folder")
    add("--time", type=duration, default=460.0, help="such as 90s or 10m; default 460s")
    add("--fsdp-timeout", default="45", metavar="SECONDS", help="for each case; default 45")
    for name in ("device", "backend"):
        add(f"--fsdp-{name}", help="as for `run`")


def first_look(options: argparse.Namespace) -> int:
    deadline, folder = time.monotonic() + options.time, options.output
    if folder.exists() and any(folder.iterdir()):
        raise pytest.UsageError(f"{folder} is not empty; name a new folder with --output")
    folder.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    machine = survey((options.fsdp_device or "auto").lower())
    options.fsdp_share_devices = machine.can_share and len(machine.inventory.names) < 4
    codes, cut_off = [], False
    with open(folder / "summary.txt", "w", buffering=1) as summary:

        def say(line: str) -> None:
            for file in (summary, sys.stdout):
                print(inert(line), file=file, flush=True)

        for step in _steps(passed_on(options), folder):
            if cut_off or time.monotonic() >= deadline:
                cut_off = True
                say(f"{step.name}: not started")
                continue
            started = time.monotonic()
            code, cut_off = _run(step, folder / f"{step.name}.log", deadline)
            how = "cut off" if cut_off else f"exit code {code}"
            say(f"{step.name}: {how} after {time.monotonic() - started:.0f} s{_digest(step)}")
            codes.append(code)
        say(f"The reports and logs are in {folder}. A sample gives no verdict.")
    return pytest.ExitCode.INTERRUPTED if cut_off else int(any(codes))


def _steps(common: list[str], folder: Path) -> Iterator[_Step]:
    yield _Step("doctor", ["doctor", f"--fsdp-impl={LIBRARIES[0]}", *common])
    for sample, clauses in SAMPLES.items():
        for library in LIBRARIES:
            name = f"{sample}-{library}"
            report = folder / f"{name}.json"
            # With -v the log names each case as it ends, and so outlasts even a SIGKILL.
            arguments = ["run", "-v", "--disable-warnings", "-c", os.devnull, "--noconftest"]
            arguments += ["-p", "no:cacheprovider", f"--fsdp-impl={library}", *common]
            arguments += [f"--fsdp-clause={','.join(clauses)}", f"--fsdp-report={report}"]
            yield _Step(name, arguments, report)


def _run(step: _Step, log: Path, deadline: float) -> tuple[int, bool]:
    """The exit code, and whether time ran out or the user interrupted."""
    parent = os.getpid()
    with log.open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", "-m", "fsdp_conformance.harness.cli", *step.arguments],
            env={"NCCL_DEBUG": "WARN", **os.environ, **NO_SETTINGS},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches it once, through this process.
            preexec_fn=lambda: die_with_parent(parent, signal.SIGTERM),
        )
    try:
        return process.wait(deadline - time.monotonic()), False
    except (subprocess.TimeoutExpired, KeyboardInterrupt):
        process.terminate()
    try:
        return process.wait(_TO_STOP), True
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait(), True


def _digest(step: _Step) -> str:
    if not (step.report and step.report.exists()):
        return ""
    report = Report.read(step.report)
    counts = Counter(case.status for case in report.cases)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "no case"
    red = [f"\n  {case.status}: {case.id}" for case in report.cases if case.status in RED]
    return f" on {device_words(report.environment)}: {tally}{''.join(red)}"
