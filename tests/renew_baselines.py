"""Ship these reports as baselines, and write the pages of results from all that are shipped.

python tests/renew_baselines.py reports/*.json
"""

import gzip
import re
import sys
from dataclasses import replace
from pathlib import Path

from fsdp_conformance.harness.report import baselines, markdown
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.status import RED, UNDECIDED, GapKind
from support import ROOT

NAMES = (
    "torch",
    "torch-orig-params",
    "torch-fsdp2",
    "fairscale",
    "deepspeed",
    "megatron",
    "accelerate",
    "accelerate-fsdp1",
    "lightning",
    "lightning-trainer",
    "simplefsdp",
    "tinyfsdp",
)
HEADLINE = (
    *("torch", "torch-orig-params", "torch-fsdp2", "fairscale", "deepspeed", "megatron"),
    *("accelerate", "lightning", "simplefsdp"),
)
MARKS = {"met": "**met**", "not-offered": "-"}
CONFIGURED = {"accelerate (fsdp_version=1)": "accelerate-fsdp1"}
OF_THE_LIBRARY = {GapKind.REFUSED, GapKind.UNDECIDED}
UNASKABLE = {ErrorKind.OWN_LOOP, ErrorKind.COMPILED}
FOLDERS = re.compile(r"(?<![\w:/.])/[\w.+-][\w./+-]*/")
"""Those of absolute paths, which tell of the machine."""


def pages():
    reports = [baselines.read_shipped(name) for name in NAMES]
    return {"results.md": markdown.results(reports), "findings.md": markdown.findings(reports)}


def readme():
    """With its table of the main profiles, from the first column's heading to a blank line."""
    reports = [baselines.read_shipped(name) for name in HEADLINE]
    found = [{each.name: each.status for each in report.profiles} for report in reports]
    rows = [["profile", *HEADLINE], ["---"] * (1 + len(HEADLINE))]
    for name in list(Profile)[:7]:
        rows.append([name, *(MARKS.get(each[name], each[name]) for each in found)])
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)^\| profile .*\n(\|.*\n)*", table, (ROOT / "README.md").read_text())


def ship(path):
    report = Report.read(path)
    name = CONFIGURED.get(label := report.implementation.label, label)
    unrun = {case.error_kind for case in report.cases if case.status in UNDECIDED}
    whole = unrun <= UNASKABLE and all(gap.kind in OF_THE_LIBRARY for gap in report.gaps)
    if name not in NAMES or not whole or any(case.status in RED for case in report.cases):
        sys.exit(f"{path} is no whole and green run of a built-in adapter")
    if report.environment.full_product:
        sys.exit(f"{path} has the full product: beside it, a default run would have regressions")
    text = FOLDERS.sub("", replace(report, runs=[]).as_json())
    (baselines.folder() / f"{name}{baselines.SUFFIX}").write_bytes(
        gzip.compress(text.encode(), mtime=0)
    )


if __name__ == "__main__":
    for given in sys.argv[1:]:
        ship(Path(given))
    for page, content in pages().items():
        (ROOT / "docs" / page).write_text(content)
    (ROOT / "README.md").write_text(readme())
