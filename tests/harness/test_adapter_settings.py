"""`--fsdp-option`, and the known deviations that depend on it or come from a library below."""

import json
from dataclasses import dataclass
from enum import Enum
from typing import Literal

import pytest

from fsdp_conformance.harness import AdapterSettings
from fsdp_conformance.harness.adapter.settings import choose, texts_of
from fsdp_conformance.harness.report.deviation_files import load_deviations
from fsdp_conformance.harness.report.deviations import DeviationError
from support import command, run_pytest, write


class Mode(Enum):
    FAST = "fast"
    SAFE = "Safe"


@dataclass(frozen=True)
class Settings(AdapterSettings):
    version: Literal[1, 2] = 2
    reshard: bool | None = None
    bucket_size: int = 8
    share: float = 0.5
    mode: Mode = Mode.FAST
    label: str = ""


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *(("version", "1", 1), ("reshard", "True", True), ("reshard", "0", False)),
        *(("reshard", "None", None), ("bucket-size", "16", 16), ("share", "1e-1", 0.1)),
        *(("mode", "safe", Mode.SAFE), ("label", "a=b, C", "a=b, C"), ("label", "none", "none")),
    ],
)
def test_a_setting_gets_its_type_and_its_text_chooses_it_again(key, text, value):
    chosen = choose(Settings(), {key: text})
    found = getattr(chosen, key.replace("-", "_"))
    assert (found, type(found)) == (value, type(value))
    assert choose(Settings(), texts_of(chosen)) == chosen


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("version", "3", "version must be 1 or 2, not '3'"),
        ("reshard", "maybe", "must be true or false or none"),
        ("bucket_size", "1.5", "must be a whole number"),
        ("share", "", "must be a number"),
        ("mode", "slow", "must be fast or Safe"),
        ("verison", "1", r"no option 'verison'. Its options: version \(1 or 2\); reshard"),
    ],
)
def test_a_bad_setting_lists_the_choices(key, text, message):
    with pytest.raises(ValueError, match=message):
        choose(Settings(), {key: text})


@pytest.mark.parametrize(
    ("table", "holds"),
    [
        *(("{ version = 1 }", True), ("{ version = [2, '1'] }", True), ("{ version = 2 }", False)),
        *(("{ version = 1, reshard = 'None' }", True), ("{ version = 1, reshard = true }", False)),
    ],
)
def test_a_deviation_holds_under_its_settings(tmp_path, table, holds):
    (path := tmp_path / "known.toml").write_text(
        f'[[deviation]]\nclause = "a.b"\nreason = "x"\noptions = {table}'
    )
    (entry,) = load_deviations(path)
    assert entry.holds_for(["mine"], "1", "sim", texts_of(Settings(version=1))) == holds


@pytest.mark.parametrize(
    ("table", "message"),
    [
        *(("'version=1'", "must be a table"), ("{ version = [] }", "must be a table")),
        ("{ verison = 1 }", "no option 'verison'. Its options: version, reshard"),
    ],
)
def test_bad_settings_in_a_deviation_name_their_line(tmp_path, table, message):
    (path := tmp_path / "known.toml").write_text(
        f'[[deviation]]\nclause = "a.b"\nreason = "x"\noptions = {table}'
    )
    with pytest.raises(DeviationError, match=f"known.toml:4: .*{message}"):
        load_deviations(path)[0].holds_for(["mine"], "1", "sim", texts_of(Settings()))


ADAPTERS = """
from dataclasses import dataclass

from fsdp_conformance.adapters.ddp import DdpAdapter
from fsdp_conformance.harness import AdapterSettings

@dataclass(frozen=True)
class Settings(AdapterSettings):
    level: int = 0
    quiet: bool = False

class Below(DdpAdapter):
    name, version, deviations = "below", "7.0", "below.toml"

class Layer(DdpAdapter):
    name, version, deviations = "layer", "1.0", "layer.toml"
    settings, underlying = Settings(), Below()

    def __init__(self):
        self.level = self.settings.level
"""
TESTS = """
from fsdp_conformance.harness import Level, clause

@clause("mine.level", Level.OPTIONAL)
def test_level(fsdp_world):
    "It must be 0."
    assert not fsdp_world.adapter.level, "the level is set"

@clause("mine.inherited", Level.OPTIONAL)
def test_inherited(fsdp_world):
    "It must not go wrong."
    assert False, "as below"

@clause("mine.avoided", Level.OPTIONAL)
def test_avoided(fsdp_world):
    "It must pass."

@clause("mine.otherwise", Level.OPTIONAL)
def test_otherwise(fsdp_world):
    "It must not go wrong."
    assert False, "in its own way"
"""
BELOW = """
[[deviation]]
id = "old"
clause = ["mine.inherited", "mine.avoided", "mine.otherwise", "mine.absent"]
reason = "It is old."
versions = ">=7"
message = "as below"
"""
LAYER = '[[deviation]]\nid = "level"\nclause = "mine.level"\nreason = "x"\noptions = { level = 1 }'


@pytest.fixture
def layer(tmp_path):
    write(tmp_path, layer=ADAPTERS, test_mine=TESTS)
    (tmp_path / "below.toml").write_text(BELOW)
    (tmp_path / "layer.toml").write_text(LAYER)
    ini = "[pytest]\nfsdp_impl = layer.py:Layer\nfsdp_option =\n level=2\n quiet = true\n"
    (tmp_path / "pytest.ini").write_text(ini + "fsdp_device = cpu\nfsdp_no_confirm = true")
    return tmp_path


def test_settings_reach_the_ranks_the_report_and_the_deviations(layer):
    run = run_pytest(layer, "--fsdp-option", "level=1")

    assert run.report["implementation"]["options"] == {"level": "1", "quiet": "true"}
    assert "layer 1.0 (level=1, quiet=true)" in run.output
    assert {name: (case["status"], case["deviation"]) for name, case in run.cases.items()} == {
        "mine.level[w2]": ("known-deviation", "level"),
        "mine.inherited[w2]": ("known-deviation", "below/old"),
        "mine.avoided[w2]": ("passed", ""),
        "mine.otherwise[w2]": ("failed", ""),
    }
    below = {each["id"]: each["underlying"] for each in run.report["findings"]}
    assert below == {"level": "", "below/old": "below", "new-1": ""}
    assert run.report["unmatched_deviations"] == []
    assert "--fsdp-option=level=1" in run.cases["mine.otherwise[w2]"]["command"]

    assert command(layer, "draft-expect", "report.json", "-o", "draft.toml").returncode == 0
    (drafted,) = load_deviations(layer / "draft.toml")
    assert dict(drafted.options) == {"level": ("1",), "quiet": ("true",)}
    run.report["implementation"]["options"]["level"] = "2"
    (layer / "other.json").write_text(json.dumps(run.report))
    merged = command(layer, "merge", "report.json", "other.json", "-o", "whole.json")
    assert "differ in the library" in merged.stderr


@pytest.mark.rare
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fsdp-option=level"], "expected KEY=VALUE, got 'level'"),
        (["--fsdp-option=level=high"], "level must be a whole number, not 'high'"),
        (["--fsdp-impl=ddp", "--fsdp-option=speed=1"], "no option 'speed'. Its options: none"),
    ],
)
def test_a_bad_option_stops_the_run(layer, arguments, message):
    run = run_pytest(layer, *arguments)
    assert (run.code, message in run.output) == (4, True), run.output
