"""Ranks outlive a failure only if it has left no trace."""

import pytest

from fsdp_conformance.harness.spec.default_run import full_product_only
from support import SUITE, run_pytest, write

LIBRARY = """
import torch
from tinyfsdp.adapter import TinyAdapter, TinySharded

BUSY, STACK = False, []

class Settings:
    depth = 0

class Proxy(list):
    __dict__ = property(lambda self: 1 / 0)
    __len__ = None

SETTINGS, PROXY = Settings(), Proxy()

class Closing(TinySharded):
    trouble = None

    def close(self):
        if self.trouble:
            self.trouble()

class Library(TinyAdapter):
    def shard(self, recipe):
        return Closing(recipe)
"""
FAILURES = """
import os, time
import pytest, torch
import torch.distributed as dist
import library

def reduce(world, **options):
    dist.all_reduce(torch.ones(1, device=world.device), **options)

def closes(world, trouble):
    world.shard(world.recipe(lambda: torch.nn.Linear(2, 2))).trouble = trouble

def touch_freed_storage(world):
    freed = torch.ones(2, device=world.device)
    freed.untyped_storage().resize_(0)
    freed + 1

CLEAN = {
    "nothing": lambda world, request: None,
    "training": lambda world, request: closes(world, None) or reduce(world),
    "seed": lambda world, request: torch.manual_seed(5),
}
UNCLEAN = {
    "flag": lambda world, request: setattr(library, "BUSY", True),
    "stack": lambda world, request: library.STACK.append(1),
    "singleton": lambda world, request: setattr(library.SETTINGS, "depth", 1),
    "attribute": lambda world, request: setattr(library.Settings, "depth", 1),
    "patch": lambda world, request: setattr(torch, "tanh", torch.sin),
    "context": lambda world, request: torch.autograd.graph.save_on_cpu().__enter__(),
    "unmatched": lambda world, request: world.rank or reduce(world, async_op=True),
    "teardown": lambda world, request: request.addfinalizer(lambda: reduce(world)),
    "device": lambda world, request: touch_freed_storage(world),
    "close_raises": lambda world, request: closes(world, lambda: 1 / 0),
    "close_exits": lambda world, request: closes(world, lambda: os._exit(3)),
    "close_hangs": lambda world, request: closes(world, lambda: time.sleep(1000)),
    "last": lambda world, request: None,
}

@pytest.mark.parametrize("name", CLEAN | UNCLEAN)
def test(fsdp_world, request, name):
    with open(f"rank{fsdp_world.rank}.txt", "a") as pids:
        print(os.getpid(), file=pids)
    (CLEAN | UNCLEAN)[name](fsdp_world, request)
    raise ValueError("the first cause")
"""


def test_what_a_failure_leaves_behind_decides(tmp_path):
    write(tmp_path, library=LIBRARY, test_failures=FAILURES)
    run = run_pytest(tmp_path, "--fsdp-impl=library:Library", "--fsdp-device=sim")
    assert list(run.statuses.values()) == ["failed"] * 16
    for name, case in run.cases.items():
        cause = "illegal memory access" if "device" in name else "ValueError: the first cause"
        assert cause in case["message"].partition("\n")[0], case
    pids = (tmp_path / "rank0.txt").read_text().split()
    assert len(set(pids[:4])) == 1
    assert len(set(pids[3:])) == 13, pids
    assert "ranks were started 13 times" in run.output


@pytest.mark.slow
def test_a_default_run_starts_ranks_seldom_and_ends_as_in_isolation(tmp_path):
    options = (*SUITE, "--fsdp-impl=torch", "--fsdp-device=sim")
    kept = run_pytest(tmp_path, *options)
    assert kept.code == 0, kept.output
    # Each case that touches freed storage costs a start, so the bound is a share of all cases.
    starts = int(kept.output.partition("ranks were started ")[2].split()[0])
    assert starts <= (len(kept.cases) + len(full_product_only())) / 46
    isolated = run_pytest(tmp_path, *options, "--fsdp-isolate", timeout=3600)
    assert isolated.statuses == kept.statuses
