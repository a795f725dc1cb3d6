"""What a CI job goes by, the exit code and the files, never shows a result that the run lacks."""

from __future__ import annotations

import argparse
import os
import sys

import pytest

from fsdp_conformance.harness.plugin.earlier_files import EarlierFiles
from fsdp_conformance.harness.plugin.options import junit_path, read_paths, read_settings
from fsdp_conformance.harness.protocol.launch import MARK
from fsdp_conformance.harness.spec.status import Verdict

VERDICT: pytest.StashKey[Verdict] = pytest.StashKey()
"""Set by a run that has published its result."""


def _has_the_results(config: pytest.Config) -> bool:
    """A rank has not, nor has an xdist worker, nor any process of torchrun's but the first."""
    helps = config.pluginmanager.has_plugin("fsdp-worker") or hasattr(config, "workerinput")
    return not (helps or (os.environ.get(MARK) and os.environ.get("RANK", "0") != "0"))


def _only_informs(parsed: argparse.Namespace) -> bool:
    return any(getattr(parsed, name, False) for name in ("help", "version", "markers", "cacheshow"))


def set_earlier_files_aside(config: pytest.Config, parsed: argparse.Namespace) -> None:
    if _has_the_results(config) and not _only_informs(parsed):
        spared = [*read_paths(config, parsed, "expect"), *filter(None, [junit_path(parsed)])]
        EarlierFiles.of(config).set_aside(read_paths(config, parsed, "report", "html"), spared)


def put_earlier_files_back(config: pytest.Config, code: int) -> None:
    """A run of other tests leaves alone the files that only the ini file names."""
    ended_well = code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    if ended_well and VERDICT not in config.stash and not read_settings(config).demanded:
        EarlierFiles.of(config).put_back()


def exit_code(config: pytest.Config, code: object) -> object:
    """The last word, whatever has ended the run and whichever plugin has changed its code."""
    verdict = config.stash.get(VERDICT, None)
    if code or verdict == Verdict.CONFORMANT or not _has_the_results(config):
        return code
    by_ini = not _only_informs(config.option) and read_settings(config).require_conformant
    if not (by_ini or config.option.fsdp_require_conformant):
        return code
    problem = f"the verdict is `{verdict}`" if verdict else "this run gave no verdict"
    print(f"--fsdp-require-conformant: {problem}", file=sys.stderr)
    return pytest.ExitCode.TESTS_FAILED
