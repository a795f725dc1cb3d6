"""What users have stored keeps loading. Add a file for each new format, and change none."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest

from fsdp_conformance.harness.report.deviation_files import load_deviations
from fsdp_conformance.harness.report.model import Report

STORED = Path(__file__).with_name("stored")


def holds(loaded, stored):
    """All that was stored is there, beside any fields that have been added since."""
    if isinstance(stored, dict):
        return all(holds(loaded[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(loaded) == len(stored) and all(map(holds, loaded, stored))
    return loaded == stored


@pytest.mark.parametrize("path", sorted(STORED.glob("report-*.json")), ids=lambda path: path.stem)
def test_a_stored_report_loads_whole(path):
    assert holds(asdict(Report.read(path)), json.loads(path.read_text()))


def test_deviations_of_format_1_keep_their_meaning():
    first, second = load_deviations(STORED / "deviations-1.toml")
    assert first.holds_for(["mylib"], "1.3", "sim")
    assert first.covers("summon.values[w2]", "summon.values", 2)
    assert not first.covers("summon.values[w1]", "summon.values", 1)
    assert first.explains("hung", "it should not have been set")
    assert second.covers("clip.options[l2-offload-w3]", "clip.options", 3)


def test_deviations_keep_their_findings():
    first, second, other = load_deviations(STORED / "deviations-1-findings.toml")
    for entry in (first, second):
        assert (entry.id, entry.title, entry.fixed_in) == ("stale", "Old weights are used", "1.4")
        assert (entry.trigger, entry.workaround) == ("A late forward.", "Evaluate after the step.")
        assert entry.docs == "https://example.org/limits"
    assert (other.id, other.title) == ("clip-34fb68a8", "")


def test_deviations_keep_what_they_avoid():
    named, none = load_deviations(STORED / "deviations-1-avoid.toml")
    assert (named.avoid, none.avoid) == (("adam",), ())
    assert [entry.avoid for entry in load_deviations(STORED / "deviations-1.toml")] == [None, None]
