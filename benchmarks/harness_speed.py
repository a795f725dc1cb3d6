"""Time one small FSDP case on two CPU ranks under this harness, torch's two, and a bare loop.

Every figure is the median over rounds in which the contenders take turns. Run it on an idle
machine. It exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

HERE = Path(__file__).resolve().parent / "contenders"
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--fsdp-impl=torch", "--fsdp-device=cpu"]
CONTENDERS = {
    "ours": ([*PYTEST, "ours.py::test_case"], 200),
    "bare loop": (["bare.py"], 200),
    "MultiProcContinuousTest": (["continuous.py"], 200),
    "MultiProcessTestCase": (["per_case.py"], 3),
    "ours, each case crashing": ([*PYTEST, "ours.py::test_crash"], 10),
    "ours, each case stuck": ([*PYTEST, "ours.py::test_deadlock"], 5),
}


@dataclass
class Timing:
    whole: float
    per_case: float
    """The mean time from one case's start to the next one's."""
    longest: float


def measure(arguments: list[str], cases: int) -> Timing:
    with tempfile.NamedTemporaryFile("r") as stamps:
        environment = os.environ | {
            "BENCHMARK_CASES": str(cases),
            "BENCHMARK_STAMPS": stamps.name,
            "GLOO_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
            "PYTHONDONTWRITEBYTECODE": "",  # Or a checkout alone would be compiled at each start.
        }
        started = time.monotonic()
        command = [sys.executable, *arguments]
        done = subprocess.run(command, cwd=HERE, env=environment, capture_output=True, text=True)
        whole = time.monotonic() - started
        starts = [float(line) for line in stamps]
    must_fail = arguments[-1].endswith(("crash", "deadlock"))
    if len(starts) != cases or bool(done.returncode) != must_fail:
        sys.exit(f"{arguments} went wrong after {len(starts)} cases:\n{done.stdout}{done.stderr}")
    gaps = [later - earlier for earlier, later in pairwise(starts)]
    return Timing(whole, statistics.mean(gaps), max(gaps))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    samples = defaultdict(list)
    for _ in range(parser.parse_args().rounds):
        for name, (arguments, cases) in CONTENDERS.items():
            samples[name].append(measure(arguments, cases))
    print(f"{'':26}{'cases':>6}{'whole, s':>10}{'a case, ms':>12}")
    medians = []
    for name, timings in samples.items():
        columns = zip(*(vars(timing).values() for timing in timings), strict=True)
        medians.append(median := Timing(*map(statistics.median, columns)))
        print(f"{name:26}{CONTENDERS[name][1]:6}{median.whole:10.1f}{median.per_case * 1e3:12.1f}")
    ours, bare, continuous, per_case, crashing, stuck = medians
    targets = [
        ("whole time over MultiProcContinuousTest's", ours.whole / continuous.whole, "<=", 0.6),
        ("times cheaper than MultiProcessTestCase", per_case.per_case / ours.per_case, ">=", 200),
        ("ms a case over the bare loop", (ours.per_case - bare.per_case) * 1e3, "<=", 3),
        ("s from a crash to the next case, at worst", crashing.longest, "<=", 0.5),
        ("s from a deadlock to the next case, at worst", stuck.longest, "<=", 5),
    ]
    missed = False
    for title, value, sense, limit in targets:
        met = value <= limit if sense == "<=" else value >= limit
        missed |= not met
        print(f"{title}: {value:.3g} (target {sense} {limit}: {'met' if met else 'MISSED'})")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
