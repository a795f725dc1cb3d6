"""Each known deviation of torch shows without the harness."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).with_name("reproductions")

EXPECTED = {
    ("rewrap_outer_parameters", 2): [
        "use_orig_params=False: the outer weight in forward has shape (4, 4), 0 bytes",
        "use_orig_params=True: the outer weight in forward has shape (10,)",
    ],
    ("rewrap_outer_parameters", 1): [
        "use_orig_params=False: state dict ['_flat_param', '1.weight', '1.bias']"
    ],
    ("summon_inner_first", 2): ["forward failed: Non-root FSDP instance's `_is_root`"],
    ("summon_names_on_root", 1): ["plain ['weight', 'bias'], summoned []"],
}


def run_ranks(script, size, store):
    """What rank 0 prints."""
    ranks = [
        subprocess.Popen(
            [sys.executable, SCRIPTS / f"{script}.py", str(rank), str(size), store],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for rank in range(size)
    ]
    try:
        outputs = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * size, "\n".join(outputs)
    return outputs[0]


@pytest.mark.parametrize(("script", "size"), EXPECTED)
def test_torch_alone_shows_the_deviation(script, size, tmp_path):
    output = run_ranks(script, size, tmp_path / "store")
    for line in EXPECTED[script, size]:
        assert line in output


def test_every_script_is_run():
    assert {path.stem for path in SCRIPTS.glob("*.py")} == {script for script, _ in EXPECTED}
