"""No case affects another."""

import json

import pytest

from support import SUITE, finish, run_pytest, start_pytest, write

TORCH = "--fsdp-impl=torch"

VANDALS = """
import os, random, threading, time, warnings
import pytest, torch
import torch.distributed as dist

KEPT = []

def snapshot(world):
    return repr((
        random.random(), torch.rand(2), torch.rand(2, device=world.device).cpu(),
        torch.get_default_dtype(), torch.empty(0).device, torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"), torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.allow_tf32, warnings.filters, os.environ.get("LEFT"), os.getcwd(),
        dist.get_pg_count() and len(dist.distributed_c10d._world.pg_map),
        torch.accelerator.current_device_index(), torch.accelerator.current_stream(),
        torch.accelerator.memory_allocated(), threading.active_count(),
        torch.nn.Identity()(1),
    ))

def cycle(world):
    garbage = [torch.ones(1000, device=world.device)]
    garbage.append(garbage)

UNDONE = {
    "nothing": lambda world: None,
    "seeds": lambda world: (torch.manual_seed(99), random.seed(99)),
    "dtype": lambda world: torch.set_default_dtype(torch.float64),
    "device": lambda world: torch.set_default_device("meta"),
    "grad": lambda world: torch.set_grad_enabled(False),
    "autocast": lambda world: torch.set_autocast_enabled("cpu", True),
    "deterministic": lambda world: torch.use_deterministic_algorithms(True),
    "tf32": lambda world: setattr(torch.backends.cudnn, "allow_tf32", True),
    "filters": lambda world: warnings.simplefilter("error"),
    "environment": lambda world: (os.environ.update(LEFT="1"), os.chdir("/")),
    "groups": lambda world: dist.new_group([0]) and dist.new_group(),
    "index": lambda world: torch.accelerator.set_device_index(3),
    "stream": lambda world: torch.accelerator.set_stream(torch.Stream(world.device)),
    "garbage": cycle,
}
BEYOND_UNDOING = {
    "memory": lambda world: KEPT.append(torch.ones(9, device=world.device)),
    "cached_group": lambda world: KEPT.append(dist.new_group()),
    "thread": lambda world: threading.Thread(target=time.sleep, args=(99,), daemon=True).start(),
    "hook": lambda world: torch.nn.modules.module.register_module_forward_hook(lambda *_: 2),
    "world": lambda world: dist.destroy_process_group(),
    "last": lambda world: None,
}

@pytest.mark.parametrize("name", UNDONE | BEYOND_UNDOING)
def test(fsdp_world, name):
    with open(f"rank{fsdp_world.rank}.txt", "a") as seen:
        print(os.getpid(), snapshot(fsdp_world), file=seen)
    fsdp_world.gather(None)
    (UNDONE | BEYOND_UNDOING)[name](fsdp_world)
"""


def test_every_case_starts_from_the_same_state(tmp_path):
    write(tmp_path, test_vandals=VANDALS)
    run = run_pytest(tmp_path, TORCH, "--fsdp-device=sim")
    assert run.code == 0, run.output
    assert "test[memory-w2]: the case left memory allocated" in run.output
    assert "test[thread-w2]: the case left the thread 'Thread-1 (sleep)' behind" in run.output
    assert "the case left the global module hook <lambda>.<locals>.<lambda> (forward)" in run.output
    for rank in (0, 1):
        lines = (tmp_path / f"rank{rank}.txt").read_text().splitlines()
        pids, states = zip(*(line.split(" ", 1) for line in lines), strict=True)
        assert len(states) == 20
        assert set(states) == {states[0]}
        assert len(set(pids[:15])) == 1, "ranks stay warm where a reset is enough"
        assert len(set(pids[14:])) == 6, "and are replaced where it is not"


@pytest.mark.rare
def test_isolate_gives_each_case_fresh_processes(tmp_path):
    write(tmp_path, test_vandals=VANDALS)
    run = run_pytest(tmp_path, TORCH, "--fsdp-device=sim", "--fsdp-isolate", "-k", "seeds or dtype")
    assert run.code == 0, run.output
    first, second = (tmp_path / "rank0.txt").read_text().splitlines()
    assert first.split()[0] != second.split()[0]


@pytest.mark.slow
def test_order_isolation_and_xdist_change_no_outcome(tmp_path):
    shuffle = """
    import random

    def pytest_collection_modifyitems(items):
        random.Random(1).shuffle(items)
    """
    write(tmp_path, shuffle=shuffle)
    options = (*SUITE, TORCH, "--fsdp-clause=rewrap.*,ignored.*,sync.within_group,wrap.experts")
    plain = run_pytest(tmp_path, *options)
    assert plain.code == 0, plain.output
    shuffled = run_pytest(tmp_path, *options, "-p", "shuffle")
    assert list(shuffled.statuses) != list(plain.statuses)
    assert shuffled.statuses == plain.statuses
    assert run_pytest(tmp_path, *options, "--fsdp-isolate").statuses == plain.statuses
    spread = run_pytest(tmp_path, *options, "-n2")
    assert list(spread.statuses.items()) == list(plain.statuses.items())
    assert spread.report["incomplete"] == plain.report["incomplete"]


MANY = """
import json, os, warnings
import pytest, torch
import torch.distributed as dist
from torch import nn

def usage(pid):
    with open(f"/proc/{pid}/statm") as statm:
        _, pages, of_files, *_ = map(int, statm.read().split())
    # The kernel maps and drops the pages of libraries as it likes.
    resident = (pages - of_files) * os.sysconf("SC_PAGE_SIZE")
    return [resident, len(os.listdir(f"/proc/{pid}/task")), len(os.listdir(f"/proc/{pid}/fd"))]

@pytest.mark.parametrize("index", range(2000))
def test(fsdp_world, index):
    if index in (300, 1999):
        with open("pytest.pid") as written:
            controller = int(written.read())
        with open(f"{index}-{fsdp_world.rank}.json", "w") as out:
            json.dump([os.getpid(), usage(os.getpid()), usage(controller)], out)
    group = dist.new_group() if index % 20 == 0 else None
    model = fsdp_world.shard(fsdp_world.recipe(lambda: nn.Linear(64, 64), group=group))
    model.backward(model.forward(torch.ones(64, device=fsdp_world.device)).sum())
    print("some output")
"""


@pytest.mark.slow
def test_two_thousand_cases_leave_nothing_behind(tmp_path):
    write(tmp_path, test_many=MANY)
    process = start_pytest(tmp_path, TORCH, "--fsdp-device=sim", "-q")
    (tmp_path / "pytest.pid").write_text(str(process.pid))
    run = finish(process, tmp_path)
    assert list(run.statuses.values()) == ["passed"] * 2000
    for rank in (0, 1):
        early, late = (json.loads((tmp_path / f"{n}-{rank}.json").read_text()) for n in (300, 1999))
        assert late[0] == early[0], run.output[-1000:]
        # One leaked model a case would be 28 MB.
        assert late[1][0] - early[1][0] < 3 * 2**20
        assert late[1][1:] == early[1][1:], "threads and descriptors of the rank"
        assert late[2][1:] == early[2][1:], "threads and descriptors of pytest"
