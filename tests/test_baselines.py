"""The reports that the suite ships, and the pages that are written from them."""

import gzip
import re

import pytest

from fsdp_conformance.harness.cli import main
from fsdp_conformance.harness.report import baselines
from fsdp_conformance.harness.report.deviation_files import load_deviations
from renew_baselines import NAMES, pages, readme
from support import ROOT, collected_cases


def test_the_pages_are_not_stale():
    for page, content in pages().items():
        assert (ROOT / "docs" / page).read_text() == content, "run: python tests/renew_baselines.py"
    assert (ROOT / "README.md").read_text() == readme(), "run: python tests/renew_baselines.py"
    assert "\n| training | **met** |" in readme()


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_report_is_whole_and_names_no_machine(name):
    assert main(["verify", name]) == 0
    text = gzip.decompress((baselines.folder() / f"{name}.json.gz").read_bytes()).decode()
    assert not re.search(r"site-packages|/(tmp|home|root|work|usr|opt)/", text)


@pytest.mark.parametrize("name", NAMES)
def test_a_default_run_finds_a_case_for_each_of_our_known_deviations(name):
    assert baselines.read_shipped(name).unmatched_deviations == []


def test_a_case_asks_for_no_capability_that_its_clause_does_not_foresee():
    """Its profile is chosen by those, before it runs. List the others under `uses`."""
    foreseen = {name: case.needs for name, case in collected_cases().items()}
    for name in NAMES:
        assert [
            c.id for c in baselines.read_shipped(name).cases if set(c.needs) - foreseen[c.id]
        ] == []


def test_every_known_deviation_of_ours_describes_its_finding():
    files = [*(ROOT / "adapters").rglob("*.toml"), *(ROOT / "examples").rglob("deviations.toml")]
    entries = [entry for path in files for entry in load_deviations(path)]
    assert [e.place for e in entries if not (e.title and e.trigger and e.workaround)] == []


def test_the_real_libraries_differ_in_their_profiles_as_in_their_faults():
    statuses = {
        name: {p.name: p.status for p in baselines.read_shipped(name).profiles} for name in NAMES
    }
    assert len({tuple(each.values()) for each in statuses.values()}) == len(NAMES)
    met = [name for name in NAMES if statuses[name]["training"] == "met"]
    layers = ["accelerate", "accelerate-fsdp1"]
    assert met == ["torch", "torch-orig-params", "torch-fsdp2", "deepspeed", *layers, "tinyfsdp"]
    assert statuses["lightning-trainer"]["training"] == "incomplete"
    assert statuses["torch"]["offload"] == "not-met"
    assert statuses["deepspeed"]["hybrid"] == "not-offered"
