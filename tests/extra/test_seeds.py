"""No case is flaky: under twenty seeds, each at one of the world sizes 1 to 4, none goes red."""

import os

import pytest

from support import SUITE, run_pytest


@pytest.mark.parametrize("seed", range(1, 21))
def test_no_case_goes_red(tmp_path, seed):
    impl, size = os.environ.get("FSDP_IMPL", "tinyfsdp"), seed % 4 + 1
    options = [f"--fsdp-impl={impl}", f"--fsdp-seed={seed}", f"--fsdp-world-size={size}"]
    run = run_pytest(tmp_path, *SUITE, *options)
    assert run.code == 0, run.output
