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
from fsdp_conformance.harness.spec.status import RED, GapKind
from support import ROOT

NAMES = (
    "torch",
    "torch-orig-params",
    "torch-fsdp2",
    "fairscale",
    "deepspeed",
    "megatron",
    "tinyfsdp",
)
FOLDERS = re.compile(r"(?<![\w:/.])/[\w.+-][\w./+-]*/")
"""Those of absolute paths, which tell of the machine."""


def pages():
    reports = [baselines.read_shipped(name) for name in NAMES]
    return {"results.md": markdown.results(reports), "findings.md": markdown.findings(reports)}


def ship(path):
    report = Report.read(path)
    name = report.implementation.name
    whole = all(gap.kind == GapKind.REFUSED for gap in report.gaps)
    if name not in NAMES or not whole or any(case.status in RED for case in report.cases):
        sys.exit(f"{path} is no whole and green run of a built-in adapter")
    text = FOLDERS.sub("", replace(report, runs=[]).as_json())
    (baselines.folder() / f"{name}{baselines.SUFFIX}").write_bytes(
        gzip.compress(text.encode(), mtime=0)
    )


if __name__ == "__main__":
    for given in sys.argv[1:]:
        ship(Path(given))
    for page, content in pages().items():
        (ROOT / "docs" / page).write_text(content)
