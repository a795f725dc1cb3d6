"""Known deviations are strict, and their files load as people save them."""

import json

import pytest

from fsdp_conformance.harness.cli import main
from fsdp_conformance.harness.report.deviation_files import LARGEST, DeviationError, load_deviations
from support import run_pytest, write

ENTRY = '# Ours.\n\n[[deviation]]\nclause = "a.*"\nreason = "Größe"\n'


def load(tmp_path, content):
    path = tmp_path / "known.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_deviations(path)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encodings_and_line_ends(tmp_path, encoding, newline):
    (entry,) = load(tmp_path, ENTRY.replace("\n", newline).encode(encoding))
    assert (entry.clause, entry.reason) == (("a.*",), "Größe")
    assert entry.place.endswith("known.toml:3")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ENTRY + "link = http\n", ":6: not valid TOML"),
        (ENTRY + 'link = "open', ":6: not valid TOML"),
        (ENTRY.encode("cp1252"), ":5: this is not UTF-8"),
        (ENTRY + ENTRY + 'device = "sim"\n', ":11: unknown key `device`; did you mean `devices`"),
        (ENTRY + 'versions = "2.13"\n', ":6: `versions` must look like"),
        (ENTRY + "versions = 2.13\n", ":6: `versions` must be text in quotes"),
        (ENTRY + 'devices = "sim, cuda"\n', ":6: `devices` lists device types"),
        (ENTRY + 'world_sizes = ["two"]\n', ":6: `world_sizes` must be a whole number"),
        (ENTRY + 'id = "two words"\n', ":6: `id` is a short name"),
        (
            f'{ENTRY}id = "a"\ntitle = "b"\n{ENTRY}id = "a"\ntitle = "c"',
            ":10: .*`a` another `title`",
        ),
        (ENTRY + 'status = "error"\n', ":6: `status` must be one of crashed, failed, hung"),
        (ENTRY + 'message = "("\n', ":6: `message` is not a regular expression"),
        (
            ENTRY + 'avoid = ["adamm"]\n',
            ":6: `avoid` names no feature 'adamm'; did you mean `adam`",
        ),
        (ENTRY + "avoid = true\n", ":6: `avoid` must be text in quotes"),
        (ENTRY + "world_sizes = [true]\n", ":6: `world_sizes` must be a whole number"),
        (ENTRY + "devices = []\n", ":6: `devices` must be text in quotes"),
        (ENTRY + 'case = "a.b[*]"\n', ":3: an entry needs either `clause` or `case`"),
        (ENTRY.replace("Größe", " "), ":5: `reason` is empty"),
        (ENTRY + '[[deviation]]\nclause = "b.c"\n', ":6: an entry needs a `reason`"),
        (ENTRY.replace("deviation", "deviations"), ":3: unexpected `deviations`"),
        (ENTRY.replace("[[deviation]]", "[deviation]"), ":3: unexpected `deviation`"),
        ("format = 2\n" + ENTRY, ":1: format 2 is not known"),
        (ENTRY + f"link = {'[' * 5000}{']' * 5000}\n" + ENTRY, ":6: values are nested too deeply"),
        (ENTRY + f"link = {'{a=' * 5000}", ":6: values are nested too deeply"),
        (ENTRY + f"{'a.' * 200_000}a = 1", ":6: a key has over 100 parts"),
        (ENTRY + f"min_world_size = {'9' * 5000}\n" + ENTRY, ":6: a number has too many digits"),
        (ENTRY + f"min_world_size = 0x{'f' * 5000}", ":6: `min_world_size` is too large"),
        (f"format = 0x{'f' * 5000}", ":1: format a value of this size is not known"),
        (ENTRY + f"versions = '>{'9' * 5000}'", ":6: `versions` must look like"),
        (ENTRY + f"message = '{'(' * 5000}{')' * 5000}'", ":6: `message` is nested too deeply"),
        (ENTRY + "message = 'a{99999999999}'", ":6: `message` is not a regular expression"),
        (ENTRY + f"{' ' * 500_000}\nlink = 1", ":7: `link` must be text"),
        (ENTRY + "#" * LARGEST, " is over 2 MiB"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_malformed_file_gets_its_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(DeviationError, match=f"known.toml{message}"):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ('versions = ">=2.13,<2.16"', True),
        ('versions = "==2.13.0"', True),
        ('versions = "<2.13"', False),
        ('devices = ["cuda", "sim"]', True),
        ('devices = "cuda"', False),
        ('implementations = "base"', True),
        ('implementations = "other"', False),
    ],
)
def test_conditions(tmp_path, condition, holds):
    (entry,) = load(tmp_path, ENTRY + condition)
    assert entry.holds_for(["mine", "base"], "2.13.0a0+git12", "sim") == holds


CLAUSES = """
import os
import pytest
from fsdp_conformance.harness import Level, clause, precondition

@clause("mine.wrong", Level.CORE)
@pytest.mark.parametrize("how", ["sum", 'quote"d*', "crash", "fine"])
def test_wrong(fsdp_world, how):
    "It must add up."
    if how == "crash" and fsdp_world.rank:
        os.abort()
    if how not in ("crash", "fine"):
        raise ValueError(f"{how} [\\\\d] is {0.25 + fsdp_world.rank}, in größe")

@clause("mine.all", Level.CORE)
def test_all(fsdp_world):
    "It must work."
    raise KeyError("x")

@clause("mine.broken", Level.CORE)
def test_broken(fsdp_world):
    "It must be tested."
    precondition(False, "the test works")
"""
OPTIONS = ("--fsdp-impl=ddp", "--fsdp-device=cpu")


def test_entries_are_strict(tmp_path):
    write(tmp_path, test_mine=CLAUSES)
    entries = [
        'clause = "mine.wrong"\nstatus = "failed"\nmessage = "sum"',
        'case = "mine.all[w2]"\nversions = "<1"',
        'clause = "mine.broken"',
        'clause = "mine.gone"',
        'case = "mine.wrong[other-*]"',
    ]
    text = "".join(f'[[deviation]]\nreason = "why"\n{entry}\n' for entry in entries)
    (tmp_path / "known.toml").write_text(text)
    run = run_pytest(tmp_path, *OPTIONS, "--fsdp-expect=known.toml")
    assert run.statuses == {
        "mine.wrong[sum-w2]": "known-deviation",
        'mine.wrong[quote"d*-w2]': "failed",
        "mine.wrong[crash-w2]": "crashed",
        "mine.wrong[fine-w2]": "unexpected-pass",
        "mine.all[w2]": "failed",
        "mine.broken[w2]": "error",
    }
    stale = [each.rpartition("/")[2] for each in run.report["unmatched_deviations"]]
    assert stale == ["known.toml:13: mine.gone", "known.toml:16: mine.wrong[other-*]"]
    assert "known deviations that match no case" in run.output
    assert run_pytest(tmp_path, *OPTIONS, "--fsdp-expect=known.toml", "-k", "fine").code == 1


@pytest.mark.slow
def test_a_draft_turns_a_red_run_green_but_not_conformant(tmp_path, capsys):
    write(tmp_path, test_mine=CLAUSES)
    options = (*OPTIONS, "-k", "not broken")
    assert run_pytest(tmp_path, *options).code == 1
    command = ["draft-expect", str(tmp_path / "report.json"), "-o", str(tmp_path / "known.toml")]
    assert main(command) == 0
    run = run_pytest(tmp_path, *options, "--fsdp-expect=known.toml")
    assert (run.code, run.report["verdict"]) == (0, "not-conformant"), run.output
    assert sorted(run.statuses.values()) == ["known-deviation"] * 4 + ["passed"]
    strict = run_pytest(tmp_path, *options, "--fsdp-expect=known.toml", "--fsdp-require-conformant")
    assert strict.code == 1
    assert main(command) == 4
    assert "its reasons would be lost" in capsys.readouterr().err


@pytest.mark.rare
def test_which_rank_fails_first_does_not_matter(tmp_path):
    source = """
    import time

    def test(fsdp_world):
        time.sleep(0.2 * fsdp_world.rank)
        raise ValueError(["early", "late"][fsdp_world.rank])
    """
    write(tmp_path, test_mine=source)
    entry = '[[deviation]]\ncase = "*::test[*]"\nreason = "why"\nmessage = "late"'
    (tmp_path / "known.toml").write_text(entry)
    run = run_pytest(tmp_path, *OPTIONS, "--fsdp-expect=known.toml")
    assert run.statuses == {"test[w2]": "known-deviation"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ('{"schema": 1, "cas', "is not JSON, or is cut short"),
        ("[]", "not a report of this suite"),
        (json.dumps({"schema": 1, "tests": []}), "missing required field `spec_version`"),
        (json.dumps({"schema": 99}), "needs a newer release"),
    ],
)
def test_drafting_from_something_else(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "report.json").write_text(content)
    assert main(["draft-expect", str(tmp_path / "report.json")]) == 4
    assert message in capsys.readouterr().err


WHOLE = """
import pytest
from fsdp_conformance.harness import Level, clause

@clause("mine.required", Level.CORE)
def test_required(fsdp_world):
    "It must work."

@clause("mine.hard", Level.RECOMMENDED)
def test_hard(fsdp_world):
    "It must work."
    assert False
"""


@pytest.mark.rare
def test_the_exit_code_can_follow_the_verdict(tmp_path):
    small = "from fsdp_conformance.harness.plugin import collection\nfrom test_mine import *\n"
    small += "collection.catalogue = lambda: [test_required.pytestmark[0].args[0]]"
    write(tmp_path, test_mine=WHOLE, conftest=small)
    plain = run_pytest(tmp_path, *OPTIONS)
    assert (plain.code, plain.report["verdict"]) == (1, "conformant")
    assert run_pytest(tmp_path, *OPTIONS, "--fsdp-require-conformant").code == 0
    filtered = run_pytest(tmp_path, *OPTIONS, "--fsdp-require-conformant", "-k", "required")
    assert (filtered.code, filtered.report["verdict"]) == (1, "incomplete")


@pytest.mark.rare
def test_a_pattern_that_backtracks_without_end_stops_the_run_with_its_line(tmp_path):
    write(tmp_path, test_mine=CLAUSES.replace('KeyError("x")', 'KeyError("a" * 99)'))
    entry = '[[deviation]]\nclause = "mine.all"\nreason = "known"\nmessage = "(a+)+$"'
    (tmp_path / "known.toml").write_text(entry)
    run = run_pytest(tmp_path, *OPTIONS, "--fsdp-expect=known.toml", "-k", "test_all or broken")
    assert (run.code, run.statuses) == (4, {"mine.all[w2]": "failed"})
    assert "known.toml:4: `message` takes over 1 s to match" in run.output
