"""What a CI job goes by, the exit code and the files, never shows a result that the run lacks."""

from __future__ import annotations

import argparse
import os
import sys

import pytest

from fsdp_conformance.harness.plugin.earlier_files import EarlierFiles
from fsdp_conformance.harness.plugin.options import Settings, junit_path, read_paths, read_settings
from fsdp_conformance.harness.protocol.launch import MARK
from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.report.profiles import unmet
from fsdp_conformance.harness.spec.status import Verdict

REPORT: pytest.StashKey[Report] = pytest.StashKey()
"""Set by a run that has published its result."""


def _has_the_results(config: pytest.Config) -> bool:
    """A rank has not, nor has an xdist worker, nor any process of torchrun's but the first."""
    helps = config.pluginmanager.has_plugin("fsdp-worker") or hasattr(config, "workerinput")
    return not (helps or (os.environ.get(MARK) and os.environ.get("RANK", "0") != "0"))


def _only_informs(parsed: argparse.Namespace) -> bool:
    return any(getattr(parsed, name, False) for name in ("help", "version", "markers", "cacheshow"))


def set_earlier_files_aside(config: pytest.Config, parsed: argparse.Namespace) -> None:
    if _has_the_results(config) and not _only_informs(parsed):
        inputs = read_paths(config, parsed, "expect", "baseline")
        spared = [*inputs, *filter(None, [junit_path(parsed)])]
        EarlierFiles.of(config).set_aside(read_paths(config, parsed, "report", "html"), spared)


def put_earlier_files_back(config: pytest.Config, code: int) -> None:
    """A run of other tests leaves alone the files that only the ini file names."""
    ended_well = code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if ended_well and REPORT not in config.stash and not read_settings(config).demanded:
        EarlierFiles.of(config).put_back()


def demands(settings: Settings) -> list[str]:
    """The options that make the exit code follow the result."""
    conformant = ["--fsdp-require-conformant"] * settings.require_conformant
    return conformant + ["--fsdp-require-profile"] * bool(settings.require_profiles)


def shortfalls(settings: Settings, report: Report) -> list[str]:
    found = [f"--fsdp-require-profile: {each}" for each in unmet(report, settings.require_profiles)]
    if settings.require_conformant and report.verdict != Verdict.CONFORMANT:
        found.append("--fsdp-require-conformant: the verdict is not `conformant`")
    return found


def exit_code(config: pytest.Config, code: object) -> object:
    """The last word, whatever has ended the run and whichever plugin has changed its code."""
    asked = config.option.fsdp_require_conformant or config.option.fsdp_require_profile
    if code or not _has_the_results(config) or (_only_informs(config.option) and not asked):
        return code
    settings, report = read_settings(config), config.stash.get(REPORT, None)
    unjudged = [f"{option}: this run gave no verdict" for option in demands(settings)]
    if not (problems := shortfalls(settings, report) if report else unjudged):
        return code
    print(*problems, sep="\n", file=sys.stderr)
    return pytest.ExitCode.TESTS_FAILED
