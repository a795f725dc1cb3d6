"""Measure how well failures that nobody has recorded are grouped into findings.

python tests/faults/grouping.py [--pairs=16] [--seed=0]
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from planting import faults
from sessions import run_with

from fsdp_conformance.harness.report import baselines
from fsdp_conformance.harness.report.findings import findings_of
from fsdp_conformance.harness.spec.status import Status


def against_the_recorded_findings(name):
    report = baselines.read_shipped(name)
    causes = {case.id: case.deviation for case in report.cases if case.deviation}
    cases = [
        replace(case, deviation="", status=Status.FAILED) if case.deviation else case
        for case in report.cases
    ]
    guessed = findings_of(replace(report, cases=cases))
    right = sum(max(Counter(map(causes.get, each.cases)).values()) for each in guessed)
    print(
        f"{name}: {len(report.findings)} recorded, {len(guessed)} guessed; "
        f"{right} of {len(causes)} cases have their group's main cause"
    )


def with_two_faults(pair):
    with tempfile.TemporaryDirectory() as folder:
        run = run_with(Path(folder), "tinyfsdp", ",".join(pair), "--fsdp-clause=[!g]*")
    if run.report:
        print(sum(not each["known"] for each in run.report["findings"]), *pair, flush=True)
    else:
        print("-", *pair, "cannot be planted together:", run.output.strip()[-200:], flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    for shipped in baselines.shipped():
        against_the_recorded_findings(shipped)
    draw = random.Random(options.seed)
    for _ in range(options.pairs):
        with_two_faults(draw.sample(sorted(faults("tinyfsdp")), 2))
