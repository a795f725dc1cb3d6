"""Run pytest as a user would: in a process of its own."""

import json
import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SUITE = ("--pyargs", "fsdp_conformance.suites")


@dataclass
class Run:
    code: int
    output: str
    report: dict | None

    @property
    def cases(self):
        """The report's cases by id, without the file's name in front."""
        assert self.report, self.output
        return {case["id"].split(".py::")[-1]: case for case in self.report["cases"]}

    @property
    def statuses(self):
        return {name: case["status"] for name, case in self.cases.items()}


def write(directory, **files):
    """Write Python files, named without their ending."""
    for name, text in files.items():
        (directory / f"{name}.py").write_text(textwrap.dedent(text))


def environment(extra=None):
    ours = ("PYTEST_", "GITHUB_", "TOX_ENV_DIR")  # The last would give all runs one pytest cache.
    signs_of_ci = ("CI", "BUILD_NUMBER")  # pytest words its output by them.
    clean = {k: v for k, v in os.environ.items() if not k.startswith(ours) and k not in signs_of_ci}
    return clean | {"COLUMNS": "200"} | (extra or {})


def start_pytest(directory, *args, env=None, **popen):
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", f"--fsdp-report={directory / 'report.json'}", *args],
        cwd=directory,
        env=environment(env),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        **{"stdin": subprocess.DEVNULL} | popen,
    )


def finish(process, directory, timeout=900, typed=None):
    try:
        output, _ = process.communicate(typed, timeout=timeout)
    finally:
        process.kill()
    path = directory / "report.json"
    return Run(process.returncode, output, json.loads(path.read_text()) if path.exists() else None)


def run_pytest(directory, *args, env=None, timeout=900):
    """Run pytest in `directory`, which should lie outside the checkout, and read its report."""
    (directory / "report.json").unlink(missing_ok=True)
    return finish(start_pytest(directory, *args, env=env), directory, timeout)


def command(directory, *args, env=None):
    """Run `fsdp-conformance` in `directory`."""
    return subprocess.run(
        [Path(sys.executable).with_name("fsdp-conformance"), *map(str, args)],
        cwd=directory,
        env=environment(env),
        text=True,
        capture_output=True,
        timeout=900,
    )


def collected_cases(*args, chosen=False):
    """The suite's cases by id, collected in this process: all, or those that a run would have."""
    found = {}

    class Catcher:
        def pytest_collection_modifyitems(self, config, items):
            every = config.pluginmanager.get_plugin("fsdp-collection").cases
            found.update({item.case_id: item for item in items} if chosen else every)
            items.clear()

    quiet = ["--collect-only", "-c", os.devnull, "--noconftest", "-p", "no:cacheprovider"]
    pytest.main([*SUITE, *quiet, *args], plugins=[Catcher()])
    return found


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value
