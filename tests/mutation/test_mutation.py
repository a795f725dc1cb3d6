"""The suite kills a seeded sample of the example's mutants. `score.py` runs them all."""

import subprocess
import sys
from pathlib import Path

import pytest
from mutants import mutants
from score import survivors

from support import environment


def score(directory, *args):
    command = [sys.executable, Path(__file__).with_name("score.py"), *args]
    return subprocess.run(command, cwd=directory, env=environment(), text=True, capture_output=True)


@pytest.mark.slow
def test_a_sample_is_killed(tmp_path):
    done = score(tmp_path, "--sample=12")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "killed 12 of 12 mutants" in done.stdout


@pytest.mark.slow
def test_a_survivor_that_is_not_listed_fails_the_run(tmp_path):
    name = "unit.Unit._gather: streams.compute.wait_stream(streams.gather) -> pass"
    done = score(tmp_path, f"--only={name}", "--fsdp-clause=train.gradient_mean")
    assert done.returncode == 1, done.stdout + done.stderr
    assert "survived, not listed: 1" in done.stdout


def test_listed_survivors_exist():
    assert set(survivors()) <= set(mutants())
