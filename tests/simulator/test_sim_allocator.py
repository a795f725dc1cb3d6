"""The model of CUDA's caching allocator. It is chosen for a whole process, so these share a run."""

import pytest

from support import SUITE, run_pytest, write

CACHING = ("--fsdp-device=sim", "--fsdp-sim-allocator=caching")
RULES = """
import pytest, torch

MIB = 1 << 20

def take(size):
    return torch.empty(size, dtype=torch.uint8, device="sim")

def counts():
    stats = torch.sim.memory_stats()
    return tuple(stats[f"{kind}_bytes.all.current"] for kind in ("allocated", "active", "reserved"))

@pytest.mark.parametrize(("size", "allocated", "reserved"), [
    (1, 512, 2 * MIB),
    (MIB, MIB, 2 * MIB),
    (MIB + 1, MIB + 512, 20 * MIB),
    (10 * MIB + 512, 10 * MIB + 512, 12 * MIB),
    (64 * MIB // 3, 22 * MIB, 22 * MIB),
])
def test_rounding(fsdp_world, size, allocated, reserved):
    tensor = take(size)
    assert counts() == (allocated, allocated, reserved)
    assert torch.sim.memory_stats()["requested_bytes.all.current"] == size
    del tensor
    assert counts() == (0, 0, reserved)
    torch.sim.empty_cache()
    assert counts() == (0, 0, 0)

def test_best_fit_and_joining(fsdp_world):
    blocks = [take(size * MIB) for size in (6, 2, 3, 2, 7)]
    blocks[0] = blocks[2] = None
    tight = take(5 * MIB // 2)
    assert counts() == (14 * MIB, 14 * MIB, 20 * MIB)
    torch.sim.empty_cache()
    del blocks, tight
    whole = take(20 * MIB)
    assert counts() == (20 * MIB,) * 3

def test_each_stream_has_its_own_pool(fsdp_world):
    take(1)
    with torch.Stream(fsdp_world.device):
        take(1)
    assert counts() == (0, 0, 4 * MIB)

def test_record_stream_holds_a_block_until_the_host_has_waited(fsdp_world):
    take(12 * MIB).record_stream(torch.sim.current_stream())
    assert counts() == (0, 0, 12 * MIB)
    take(12 * MIB).record_stream(torch.Stream(fsdp_world.device))
    take(12 * MIB)
    assert counts() == (0, 12 * MIB, 24 * MIB)
    torch.sim.synchronize()
    both = take(12 * MIB), take(12 * MIB)
    assert counts() == (24 * MIB,) * 3
"""
WASTEFUL = """
from tinyfsdp.adapter import TinyAdapter
from tinyfsdp.unit import Unit

class Wasteful(TinyAdapter):
    def shard(self, recipe):
        plain = Unit.__init__

        def keep_a_copy(unit, *args):
            plain(unit, *args)
            unit.kept = [shard.detach().clone() for shard in unit.shards]

        Unit.__init__ = keep_a_copy
        try:
            return super().shard(recipe)
        finally:
            Unit.__init__ = plain
"""


def test_its_rules(tmp_path):
    write(tmp_path, test_rules=RULES)
    run = run_pytest(tmp_path, *CACHING, "--fsdp-impl=tinyfsdp", "--fsdp-world-size=1")
    assert list(run.statuses.values()) == ["passed"] * 8, run.output
    assert run.report["environment"]["caching_allocator"]
    assert "fsdp: sim counts bytes as CUDA's caching allocator would" in run.output


@pytest.mark.slow
@pytest.mark.parametrize(("impl", "status"), [("torch", "passed"), ("w.py:Wasteful", "failed")])
def test_the_bounds_allow_for_its_rounding_and_no_more(tmp_path, impl, status):
    write(tmp_path, w=WASTEFUL)
    options = ("--fsdp-clause=memory.at_rest", "--fsdp-world-size=3", f"--fsdp-impl={impl}")
    run = run_pytest(tmp_path, *SUITE, *CACHING, *options)
    assert list(run.statuses.values()) == [status] * 2, run.output
