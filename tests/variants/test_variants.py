"""No false alarms: correct variants of the example are conformant.

By default only the one that combines the others runs. FSDP_VARIANTS=all runs each, at world sizes 2
and 3.
"""

import os
from pathlib import Path

import pytest

from support import SUITE, run_pytest

ALL = os.environ.get("FSDP_VARIANTS") == "all"
SINGLE = ("Reordered", "SmallBuckets", "LateBuckets", "Aligned", "Interleaved")


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["Combined", *SINGLE * ALL])
def test_variant_is_conformant(tmp_path, variant):
    impl = f"--fsdp-impl={Path(__file__).with_name('variants.py')}:{variant}"
    sizes = f"--fsdp-world-size={'2,3' if ALL else '2'}"
    run = run_pytest(tmp_path, *SUITE, impl, sizes, "--fsdp-device=sim")
    # The exit code also covers recommended clauses, which the verdict leaves out.
    assert run.code == 0, run.output
    assert run.report["verdict"] == "conformant", run.output
