"""Whatever a rank does costs one case, and the message names the rank and the cause."""

import signal
from pathlib import Path

import pytest

from support import finish, run_pytest, start_pytest, wait_for, write

TORCH = "--fsdp-impl=torch"
DEADLINE = 8

ACCIDENTS = """
import ctypes, os, random, signal, sys, threading, time
import pytest, torch
import torch.distributed as dist
from torch import nn
from fsdp_conformance.harness import world_size

def reduce(world, size=1, dtype=None, **options):
    return dist.all_reduce(torch.ones(size, dtype=dtype, device=world.device), **options)

class Unpicklable(Exception):
    def __init__(self):
        super().__init__("holds a lock")
        self.lock = threading.Lock()

def throw(error):
    raise error

def spin_forever():
    while True:
        pass

def flood():
    for _ in range(3000):
        print("x" * 10000)
    raise ValueError("after the flood")

ON_ONE_RANK = {
    "exception": lambda: throw(ValueError("the real cause")),
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(0),
    "sys_exit": lambda: sys.exit(0),
    "interrupt": lambda: throw(KeyboardInterrupt()),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "loop": spin_forever,
    "unpicklable": lambda: throw(Unpicklable()),
    "skip": lambda: pytest.skip("only here"),
    "flood": flood,
}

@pytest.mark.parametrize("then", ["accident", "next"])
@pytest.mark.parametrize("name", ON_ONE_RANK)
def test(fsdp_world, name, then):
    if then == "accident" and fsdp_world.rank == 1:
        ON_ONE_RANK[name]()
    reduce(fsdp_world)

def test_skip_without_collective(fsdp_world):
    if fsdp_world.rank == 0:
        pytest.skip("only here")

@pytest.fixture
def stuck_teardown(fsdp_world):
    yield
    if fsdp_world.rank == 0:
        time.sleep(1000)

def test_teardown(fsdp_world, stuck_teardown):
    pass

def test_slow_rank(fsdp_world):
    time.sleep(5.5 * fsdp_world.rank)
    reduce(fsdp_world)

@pytest.mark.parametrize("late", [0, 1])
def test_both_raise(fsdp_world, late):
    reduce(fsdp_world)
    time.sleep(0.3 * (fsdp_world.rank == late))
    raise ValueError(f"cause {fsdp_world.rank}")

def test_one_raises_further_on(fsdp_world):
    if fsdp_world.rank == 0:
        reduce(fsdp_world, async_op=True)
    time.sleep(0.3 * fsdp_world.rank)
    raise ValueError(f"cause {fsdp_world.rank}")

def two_checks(rank):
    time.sleep(0.3 * rank)
    if rank == 1:
        raise ValueError("cause 1")
    raise ValueError("cause 0")

def test_one_fails_an_earlier_check(fsdp_world):
    two_checks(fsdp_world.rank)

def test_sizes_differ(fsdp_world):
    reduce(fsdp_world)
    reduce(fsdp_world, 100 + 100 * fsdp_world.rank)

def test_dtypes_differ(fsdp_world):
    reduce(fsdp_world, 8, [torch.float32, torch.int32][fsdp_world.rank])

def test_one_finishes(fsdp_world):
    if fsdp_world.rank == 0:
        reduce(fsdp_world)

def test_unmatched_asynchronous_call(fsdp_world):
    if fsdp_world.rank == 0:
        reduce(fsdp_world, async_op=True)

def test_group_on_one_rank(fsdp_world):
    if fsdp_world.rank == 0:
        dist.new_group([0, 1])

def test_crossed_groups(fsdp_world):
    groups = [dist.new_group(), dist.new_group()]
    reduce(fsdp_world, group=groups[fsdp_world.rank])
    reduce(fsdp_world, group=groups[1 - fsdp_world.rank])

def test_crossed_but_asynchronous(fsdp_world):
    groups = [dist.new_group(), dist.new_group()]
    first = reduce(fsdp_world, group=groups[fsdp_world.rank], async_op=True)
    time.sleep(3)
    reduce(fsdp_world, group=groups[1 - fsdp_world.rank])
    first.wait()

@world_size(3)
def test_subgroups_and_messages(fsdp_world):
    group = fsdp_world.subgroup([[0, 2], [1]])
    for _ in range(1 + fsdp_world.rank % 2):
        reduce(fsdp_world, group=group)
    value = torch.ones(3, device=fsdp_world.device)
    if fsdp_world.rank == 2:
        dist.send(value, 0, group=group)
    elif fsdp_world.rank == 0:
        dist.recv(value, 2, group=group)

class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x, drop):
        for index, layer in enumerate(self.layers):
            x = x if index == drop else layer(x)
        return x

def test_layer_drop(fsdp_world):
    model = fsdp_world.shard(fsdp_world.recipe(Dropping, ["layers.0", "layers.1", "layers.2"]))
    x = torch.ones(3, device=fsdp_world.device)
    model.backward(model.forward(x, drop=1 if fsdp_world.rank else None).sum())

def test_managed_parameters_differ(fsdp_world):
    model = fsdp_world.shard(fsdp_world.recipe(lambda: nn.Linear(3, 4 + 4 * fsdp_world.rank)))
    model.forward(torch.ones(3, device=fsdp_world.device))
"""


@pytest.fixture(
    scope="module",
    params=[
        pytest.param("sim", marks=pytest.mark.rare),
        pytest.param("cpu", marks=pytest.mark.slow),
    ],
)
def run(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("accidents")
    write(directory, test_accidents=ACCIDENTS)
    options = (f"--fsdp-device={request.param}", f"--fsdp-timeout={DEADLINE}")
    return run_pytest(directory, TORCH, *options)


@pytest.mark.parametrize(
    ("name", "status", "phrases"),
    [
        ("exception", "failed", ["rank 1: ValueError: the real cause", "left rank 0 waiting"]),
        ("segfault", "crashed", ["rank 1 was killed by SIGSEGV", "in string_at"]),
        ("abort", "crashed", ["rank 1 was killed by SIGABRT", "in test"]),
        ("exit", "crashed", ["rank 1 exited with code 0"]),
        ("sys_exit", "failed", ["rank 1: SystemExit"]),
        ("interrupt", "error", ["rank 1: KeyboardInterrupt"]),
        ("kill", "crashed", ["rank 1 was killed by SIGKILL"]),
        ("loop", "hung", ["rank 1 did not finish", "in spin_forever", "rank 0, stack"]),
        ("unpicklable", "failed", ["rank 1: ", "Unpicklable: holds a lock"]),
        ("skip", "error", ["rank 1 ended as skipped (only here), but rank 0 did not"]),
        ("flood", "failed", ["rank 1: ValueError: after the flood"]),
    ],
)
def test_an_accident_costs_one_case(run, name, status, phrases):
    case = run.cases[f"test[{name}-accident-w2]"]
    assert (case["status"], case["ranks"]) == (status, [1]), case
    assert all(phrase in case["message"] for phrase in phrases), case["message"]
    assert "by peer" not in case["message"]
    assert run.statuses[f"test[{name}-next-w2]"] == "passed"


@pytest.mark.parametrize(
    ("case", "rank"),
    [
        ("both_raise[0-w2]", 0),
        ("both_raise[1-w2]", 0),
        ("one_raises_further_on[w2]", 1),
        ("one_fails_an_earlier_check[w2]", 1),
    ],
)
def test_the_first_cause_does_not_depend_on_which_rank_is_quicker(run, case, rank):
    message = run.cases[f"test_{case}"]["message"]
    assert message.splitlines()[0] == f"rank {rank}: ValueError: cause {rank}"


def test_output_is_bounded(run):
    assert run.code == 1
    assert "bytes left out" in run.output
    assert len(run.output) < 500_000


def test_a_skip_must_be_unanimous(run):
    assert run.statuses["test_skip_without_collective[w2]"] == "error"


def test_a_hang_in_teardown(run):
    case = run.cases["test_teardown[w2]"]
    assert (case["status"], case["ranks"]) == ("hung", [0])
    assert "in stuck_teardown" in case["message"]


def test_crossed_calls_are_a_deadlock_only_if_they_block(run):
    assert run.statuses["test_crossed_but_asynchronous[w2]"] == "passed"


@pytest.mark.parametrize("case", ["test_slow_rank[w2]", "test_subgroups_and_messages[w3]"])
def test_correct_programs_are_left_alone(run, case):
    assert run.statuses[case] == "passed", run.cases[case]["message"]


@pytest.mark.parametrize(
    ("name", "status", "phrases"),
    [
        (
            "sizes_differ",
            "failed",
            ["collective 2", "rank 0: all_reduce of 100 × float32 at test_accidents.py", "of 200"],
        ),
        ("dtypes_differ", "failed", ["rank 1: all_reduce of 8 × int32"]),
        ("one_finishes", "hung", ["rank 1: finished without it", "rank 0: all_reduce"]),
        ("unmatched_asynchronous_call", "hung", ["rank 1: finished without it"]),
        ("group_on_one_rank", "hung", ["rank 0: new_group"]),
        ("crossed_groups", "hung", ["deadlock: ranks 0, 1 wait for each other"]),
        ("layer_drop", "failed", ["rank 0: all_gather", "rank 1: reduce_scatter"]),
        ("managed_parameters_differ", "failed", ["all_gather of 16", "all_gather of 32"]),
    ],
)
def test_deadlocks_are_explained_before_the_deadline(run, name, status, phrases):
    case = run.cases[f"test_{name}[w2]"]
    assert case["status"] == status, case
    assert all(phrase in case["message"] for phrase in phrases), case["message"]
    assert "deadline" not in case["message"]


THREE = "import pytest\n@pytest.mark.parametrize('n', 'abc')\ndef test(fsdp_world, n): pass"
AT_START = """
import os, time
import torch.distributed as dist

join = dist.init_process_group

def troubled(*args, **kwargs):
    if kwargs["rank"] == 1:
        {}
    join(*args, **kwargs)

dist.init_process_group = troubled
"""


@pytest.mark.slow
def test_a_hang_at_start_up_costs_one_case(tmp_path):
    once = "os.path.exists('seen') or (os.mkdir('seen'), time.sleep(1000))"
    write(tmp_path, test_three=THREE, conftest=AT_START.format(once))
    run = run_pytest(tmp_path, TORCH, "--fsdp-device=cpu", "--fsdp-timeout=2")
    assert list(run.statuses.values()) == ["hung", "passed", "passed"]
    assert "hung while starting" in run.output
    assert "in troubled" in run.output


@pytest.mark.rare
def test_ranks_that_cannot_start_stop_the_run(tmp_path):
    write(tmp_path, test_three=THREE, conftest=AT_START.format("raise OSError('no driver')"))
    run = run_pytest(tmp_path, TORCH, "--fsdp-device=cpu")
    assert run.code == 1
    assert run.statuses == {"test[a-w2]": "error"}
    assert "ranks cannot start: while starting, rank 1: OSError: no driver" in run.output


@pytest.mark.rare
def test_an_import_that_spoils_the_fork_happens_after_it(tmp_path):
    source = """
    import os, threading, time
    import pytest

    thread = threading.Thread(target=time.sleep, args=(1000,), daemon=True)
    thread.start()

    @pytest.mark.parametrize("crash", [True, False])
    def test(fsdp_world, crash):
        assert thread.is_alive()
        assert not crash or os.abort()
    """
    write(tmp_path, test_spoils=source)
    run = run_pytest(tmp_path, TORCH)
    assert list(run.statuses.values()) == ["crashed", "passed"], run.output
    assert "an import started a thread" in run.output


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.rare
@pytest.mark.parametrize("workers", ["0", pytest.param("1", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_no_rank_outlives_pytest(tmp_path, name, workers):
    source = """
    import os, pathlib, signal, subprocess, time

    def test_first(fsdp_world):
        pass

    def test_endless(fsdp_world):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "300"], start_new_session=True)
        daemon = int(subprocess.check_output("setsid sleep 300 >&- & echo $!", shell=True))
        pathlib.Path(f"{os.getpid()}-{os.getppid()}-{child.pid}-{daemon}.pids").touch()
        time.sleep(300)
    """
    write(tmp_path, test_endless=source)
    (tmp_path / "tmp").mkdir()
    process = start_pytest(
        tmp_path,
        *(TORCH, "--fsdp-device=cpu", "-n", workers),
        env={"TMPDIR": str(tmp_path / "tmp")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_for(lambda: len(list(tmp_path.glob("*.pids"))) == 2)
    pids = [pid for path in tmp_path.glob("*.pids") for pid in path.stem.split("-")]
    process.send_signal(getattr(signal, name))
    run = finish(process, tmp_path)
    wait_for(lambda: not any(map(alive, pids)), seconds=10)
    wait_for(lambda: not list(tmp_path.glob("tmp/fsdp-conformance-*")), seconds=10)
    assert run.code != 0
    if name != "SIGKILL":
        assert run.statuses == {"test_first[w2]": "passed"}
        assert run.report["verdict"] == "incomplete"
        assert "the run was interrupted" in run.report["incomplete"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_no_compiler_outlives_pytest(tmp_path, name):
    compiler = tmp_path / "compiler"
    compiler.write_text('#!/bin/sh\nsleep 300 &\ntouch "$$-$!.pids"\nwait\n')
    compiler.chmod(0o755)
    process = start_pytest(
        tmp_path,
        *(TORCH, "--fsdp-device=sim"),
        env={"CXX": str(compiler), "FSDP_CONFORMANCE_CACHE": str(tmp_path / "cache")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    (path,) = wait_for(lambda: list(tmp_path.glob("*.pids")))
    process.send_signal(getattr(signal, name))
    assert finish(process, tmp_path).code != 0
    wait_for(lambda: not any(map(alive, path.stem.split("-"))), seconds=10)
