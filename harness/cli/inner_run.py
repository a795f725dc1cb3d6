"""Run a file of the harness's own tests on real ranks, on behalf of a command."""

from __future__ import annotations

import argparse
import contextlib
import io
import os
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from fsdp_conformance.harness.cli import LOAD_PLUGINS
from fsdp_conformance.harness.protocol.launch import MARK
from fsdp_conformance.harness.protocol.target import SHARE
from fsdp_conformance.harness.report.model import Report

_PASSED_ON = ("impl", "device", "backend", "world-size", "timeout", "seed", "expect")
NO_SETTINGS = {
    **dict.fromkeys(("PYTEST_ADDOPTS", "PYTHONWARNINGS", "GITHUB_STEP_SUMMARY", MARK), ""),
    "PYTEST_TIMEOUT": "0",
}
"""Variables for a run that is the command's, and not the user's."""


def passed_on(options: argparse.Namespace) -> list[str]:
    """Those of a command's options that the plugin knows."""
    given = {name: getattr(options, f"fsdp_{name.replace('-', '_')}", None) for name in _PASSED_ON}
    words = [f"--fsdp-{name}={value}" for name, value in given.items() if value is not None]
    words += [f"--fsdp-option={each}" for each in getattr(options, "fsdp_option", None) or ()]
    return words + [SHARE] * getattr(options, "fsdp_share_devices", False)


class _UsageErrors:
    """pytest would print them, and the command may have more to say."""

    caught: pytest.UsageError | None = None
    uncollected = ""

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.uncollected += report.longreprtext if report.failed else ""

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self) -> Generator[None, Any, Any]:
        try:
            return (yield)
        except pytest.UsageError as error:
            self.caught = error
            return pytest.ExitCode.USAGE_ERROR


def run_on_ranks(
    file: Path,
    arguments: Sequence[str],
    folder: Path,
    plugins: Sequence[object] = (),
    environment: Mapping[str, str] | None = None,
) -> Report:
    """Run quietly, on this machine, whatever settings lie around. `folder` is for scratch files."""
    errors, report = _UsageErrors(), folder / "report.json"
    arguments = [
        *(str(file), *arguments, "-c", os.devnull, f"--rootdir={folder}", "--noconftest"),
        *("--import-mode=importlib", "-p", "no:cacheprovider", "--capture=no"),
        *(f"--fsdp-report={report}", *LOAD_PLUGINS),
    ]
    variables = mock.patch.dict(os.environ, {**(environment or {}), **NO_SETTINGS})
    with variables, contextlib.redirect_stdout(io.StringIO()) as output:
        code = pytest.main(arguments, plugins=[errors, *plugins])
    if errors.caught:
        raise errors.caught
    if errors.uncollected:
        raise pytest.UsageError(f"{file} cannot be collected:\n{errors.uncollected}")
    if code == pytest.ExitCode.INTERRUPTED:
        raise KeyboardInterrupt
    if not (written := Report.read(report)).cases:
        raise pytest.UsageError(f"no case ran:\n{output.getvalue()}")
    return written
