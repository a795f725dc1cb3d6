"""No exit code and no file shows a result that the run lacks, and no result is destroyed."""

import json
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from support import environment, finish, start_pytest, wait_for, write

DDP = ("--fsdp-impl=ddp", "--fsdp-device=cpu")
GATE = "--fsdp-require-conformant"
ONE = "def test(fsdp_world): pass"


def run(directory, *args, **env):
    """Unlike `run_pytest`, it leaves an earlier report to the run."""
    return finish(start_pytest(directory, *args, env=env), directory)


def texts(directory, pattern="report.json*"):
    return {path.name: path.read_text() for path in directory.glob(pattern)}


@pytest.mark.rare
@pytest.mark.parametrize(
    ("options", "conftest", "code"),
    [
        ((*DDP, "--setup-plan"), "", 1),
        (DDP, "import pytest\ndef pytest_configure(): pytest.exit('early', 0)", 1),
        ((*DDP, "--fixtures"), "", 1),
        (("--fsdp-impl=nonesuch",), "", 4),
        ((*DDP, "--fsdp-seed=x"), "", 4),
        ((*DDP, "--no-such-option"), "", 4),
        (DDP, "import nowhere", 4),
        (DDP, "import os\nos.kill(os.getpid(), 9)", -9),
    ],
    ids=["plan", "exit", "fixtures", "library", "value", "option", "conftest", "killed"],
)
def test_a_run_without_a_verdict_is_red_and_sets_earlier_files_aside(
    tmp_path, options, conftest, code
):
    write(tmp_path, test_one=ONE, conftest=conftest)
    for name in ("report.json", "report.json.old", "page.html"):
        (tmp_path / name).write_text(name)
    done = run(tmp_path, *options, GATE, "--fsdp-html=page.html")
    assert done.code == code, done.output
    assert texts(tmp_path) == {
        "report.json.old": "report.json.old",
        "report.json.old2": "report.json",
    }
    assert texts(tmp_path, "page.html*") == {"page.html.old": "page.html"}
    assert code < 0 or "report.json.old2" in done.output


def test_a_finished_run_replaces_the_report_and_says_when_and_how_it_ran(tmp_path):
    forgives = "import pytest\n@pytest.hookimpl(wrapper=True)\ndef pytest_sessionfinish(session):\n"
    write(tmp_path, test_one=ONE, conftest=f"{forgives} yield\n session.exitstatus = 0")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = -q")
    (tmp_path / "report.json").touch(0o600)
    before = datetime.now(UTC) - timedelta(seconds=1)
    done = run(tmp_path, *DDP, GATE, PYTEST_ADDOPTS="-k 'not other'")
    assert done.code == 1, "no plugin's exit code stands in for a verdict"
    assert list(texts(tmp_path)) == ["report.json"]
    assert (tmp_path / "report.json").stat().st_mode & 0o777 == 0o600
    (record,) = done.report["runs"]
    started, finished = (datetime.fromisoformat(record[key]) for key in ("started", "finished"))
    assert before <= started <= finished <= datetime.now(UTC)
    assert record["options"][:3] == ["-q", "-k", "not other"]
    assert record["options"][-3:] == [*DDP, GATE]


@pytest.mark.rare
def test_an_interrupted_run_keeps_the_earlier_report_beside_its_own(tmp_path):
    waits = "import pathlib, time\ndef test(fsdp_world): pathlib.Path('in').touch(); time.sleep(99)"
    write(tmp_path, test_waits=waits)
    (tmp_path / "report.json").write_text("whole")
    process = start_pytest(tmp_path, *DDP)
    wait_for((tmp_path / "in").exists)
    process.send_signal(signal.SIGTERM)
    assert finish(process, tmp_path).report["verdict"] == "incomplete"
    assert (tmp_path / "report.json.old").read_text() == "whole"


@pytest.mark.rare
@pytest.mark.parametrize(
    ("option", "code", "kept"),
    [
        ("--collect-only", 0, "report.json"),
        ("--help", 0, "report.json"),
        ("--fsdp-seed=x", 4, "report.json.old"),
    ],
)
def test_the_ini_files_report_outlasts_a_listing_but_no_refusal(tmp_path, option, code, kept):
    write(tmp_path, test_one=ONE)
    settings = "[pytest]\nfsdp_impl = ddp\nfsdp_device = cpu\nfsdp_report = report.json"
    (tmp_path / "pytest.ini").write_text(settings)
    (tmp_path / "report.json").write_text(json.dumps("whole"))
    words = [sys.executable, "-m", "pytest", option]
    done = subprocess.run(words, cwd=tmp_path, env=environment(), capture_output=True)
    assert (done.returncode, list(texts(tmp_path))) == (code, [kept])
