"""How a real device reports freed storage, and where a rank waits for it."""

import re

import pytest

from fsdp_conformance.harness.controller.stacks import is_waiting
from support import run_pytest, write

TINY, SIM = "--fsdp-impl=tinyfsdp", "--fsdp-device=sim"

FAULTS = """
import ctypes, os, sys
import pytest
from fsdp_conformance.harness.devices.sim import SimDevice

ILLEGAL = "CUDA error: an illegal memory access was encountered"

def throw(text):
    raise RuntimeError(text)

def abort(text):
    print(text, file=sys.stderr, flush=True)
    os.abort()

REPORTS = {
    "cuda": lambda: throw(ILLEGAL),
    "cublas": lambda: throw("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED in cublasSgemm"),
    "nccl": lambda: throw("NCCL error in: NCCLUtils.cpp:77, unhandled cuda error"),
    "watchdog": lambda: abort(f"watchdog thread terminated with exception: {ILLEGAL}"),
    "host": lambda: ctypes.string_at(0),
    "reset": lambda: setattr(SimDevice, "synchronize", lambda self: throw(ILLEGAL)),
    "other_error": lambda: throw("expected to be in states"),
    "other_abort": lambda: abort("free(): invalid pointer"),
    "no_memory": lambda: throw("unhandled cuda error\\\\nCuda failure 2 'out of memory'"),
    "other_reset": lambda: setattr(SimDevice, "synchronize", lambda self: throw("ECC error")),
}

@pytest.mark.parametrize("expected", ["known", "unknown"])
@pytest.mark.parametrize("name", REPORTS)
def test(fsdp_world, name, expected):
    if fsdp_world.rank == 1:
        REPORTS[name]()
"""
ENTRIES = """
[[deviation]]
case = "*-known-*"
reason = "It touches freed storage."
status = "failed"
message = "illegal memory access"

[[deviation]]
case = "*-unknown-*"
reason = "Something else."
message = "wrong gradients"
"""


@pytest.mark.rare
def test_a_deviation_for_freed_storage_holds_however_that_is_reported(tmp_path):
    write(tmp_path, test_faults=FAULTS)
    (tmp_path / "known.toml").write_text(ENTRIES)
    run = run_pytest(tmp_path, TINY, SIM, "--fsdp-expect=known.toml")
    statuses = list(run.statuses.values())
    others = ["failed", "crashed", "failed", "error"]
    assert statuses[0::2] == ["known-deviation"] * 6 + others
    assert statuses[1::2] == ["failed"] * 3 + ["crashed"] * 2 + ["failed"] + others
    aborted = run.cases["test[watchdog-unknown-w2]"]["message"].partition("\n")[0]
    assert re.match("rank 1 was killed by SIGABRT .*, after: .*illegal memory access", aborted)


@pytest.mark.parametrize(
    ("line", "waits"),
    [
        ('values = sums.to("cpu")', True),
        ("loss = float(total)", True),
        ("host.copy_(sums)", True),
        ("count = total.item()", True),
        ("time.sleep(float(seconds))", False),
        ("result = torch.mm(a, b).float()", False),
    ],
)
def test_a_rank_that_reads_a_value_waits_for_the_device(tmp_path, line, waits):
    write(tmp_path, program=line)
    frame = f'  File "{tmp_path / "program.py"}", line 1 in step'
    assert is_waiting(f"Current thread 0x1 (most recent call first):\n{frame}\n") == waits
