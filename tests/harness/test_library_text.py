"""Whatever a library says stays text, in a terminal, a CI log and the page."""

import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_conformance.harness.report.text import inert
from support import command, run_pytest, write

ACTS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e]|^\s*::|##\w*\[", re.MULTILINE)
LIBRARY = r"""
from fsdp_conformance.harness import Adapter

WORDS = "größe \x1b[2J\0\x9b\u202e ##[error]\r::error::one\n  ::error::two"

class Loud(Adapter):
    name = version = WORDS

    def shims(self, device_type):
        return [WORDS]

    def shard(self, recipe):
        raise RuntimeError(WORDS)
"""
TESTS = """
import warnings
import pytest
from fsdp_conformance.harness import NotRun, Refused
from loud import WORDS

def throw(error):
    raise error

WAYS = {
    "raises": lambda: throw(ValueError(WORDS)),
    "prints": lambda: print(WORDS),
    "warns": lambda: warnings.warn(WORDS),
    "refuses": lambda: throw(Refused(WORDS)),
    "lacks": lambda: throw(NotRun(WORDS)),
    "skips": lambda: pytest.skip(WORDS),
    "expects": lambda: pytest.xfail(WORDS),
}

@pytest.mark.parametrize("way", WAYS)
def test(fsdp_world, way):
    WAYS[way]()
"""
OPTIONS = ("--fsdp-impl=loud:Loud", "--fsdp-device=cpu")


@pytest.mark.rare
@pytest.mark.parametrize("capture", ["fd", pytest.param("no", marks=pytest.mark.slow)])
def test_in_a_run_and_what_is_made_of_its_report(tmp_path, capture):
    write(tmp_path, loud=LIBRARY, test_ways=TESTS)
    run = run_pytest(tmp_path, *OPTIONS, "-rA", "-vv", f"--capture={capture}", "--fsdp-html=p.html")
    assert len(set(run.statuses.values())) == 6
    assert not ACTS.findall(run.output)
    assert r"größe \x1b[2J\x00" in run.output
    assert "\x1b[2J\0" in run.cases["test[raises-w2]"]["message"], "the report keeps it as it was"
    page = (tmp_path / "p.html").read_bytes().decode()
    assert r"größe \x1b[2J\x00" in page
    assert not re.search("[\0\x1b\x9b\r\u202e]", page)
    draft = command(tmp_path, "draft-expect", "report.json").stdout
    assert not ACTS.findall(draft)
    (entry,) = tomllib.loads(draft)["deviation"]
    assert re.search(entry["message"], run.cases["test[raises-w2]"]["message"])


@pytest.mark.slow
def test_in_the_doctors_words_and_after_a_failed_import(tmp_path):
    write(tmp_path, loud=LIBRARY, broken="from loud import WORDS\nraise ValueError(WORDS)")
    doctor = command(tmp_path, "doctor", *OPTIONS)
    for said in (doctor.stdout, run_pytest(tmp_path, "--fsdp-impl=broken:Library").output):
        assert "error::two" in said
        assert not ACTS.findall(said)


@settings(derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from([*":#[ \n\r\t\x1b\x85\xa0\\a", "::", "##", "vso"])).map("".join))
def test_no_text_acts_however_it_is_broken_into_lines(text):
    shown = inert(text)
    assert not ACTS.findall(shown.replace(" ", "\n"))
    assert inert(shown) == shown


def test_ordinary_text_is_unchanged():
    text = "a.py::test[x] c10::Error\n\t8 × float32, größe # 1"
    assert inert(text) == text
