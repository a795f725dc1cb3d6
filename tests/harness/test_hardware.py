"""What real accelerators and backends do and `sim` does not, each played by a stand-in."""

import re

import pytest

from support import SUITE, run_pytest, write

TINY, SIM = "--fsdp-impl=tinyfsdp", "--fsdp-device=sim"
TWO = "import pytest\n@pytest.mark.parametrize('n', 'ab')\ndef test(fsdp_world, n): pass"


# A broken machine

BROKEN = """
import os, time
import torch.distributed as dist

plain = dist.{name}

def broken(result, *args, **kwargs):
    plain(result, *args, **kwargs)
    if dist.get_rank() == 1:
        with open("tries", "a") as tries:
            tries.write("x")
        {action}

dist.{name} = broken
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "action", "cause"),
    [
        ("all_reduce", "result.mul_(2)", "rank 1: .*an all-reduce over simccl gave wrong values"),
        ("all_gather", "result[0].zero_()", "rank 1: .*an all-gather over simccl gave wrong"),
        ("all_reduce", "time.sleep(1000)", "hung while checking an all-reduce and an all-gather"),
    ],
)
def test_a_broken_group_stops_the_run_once(tmp_path, name, action, cause):
    write(tmp_path, test_two=TWO, conftest=BROKEN.format(name=name, action=action))
    run = run_pytest(tmp_path, TINY, SIM, "--fsdp-timeout=1")
    assert (run.code, run.statuses) == (1, {"test[a-w2]": "error"})
    assert re.search(
        f"ranks cannot start: .*{cause}", run.cases["test[a-w2]"]["message"].partition("\n")[0]
    )
    assert "No library was involved" in run.output
    assert (tmp_path / "tries").read_text() == "x"


# What a backend or a device lacks

LACKS = """
import pytest, torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from fsdp_conformance.harness.devices import cpu, cuda

cpu.CpuDevice.missing_operators = cuda.CudaDevice.missing_operators

def test_functional(fsdp_world):
    functional.all_gather_tensor(torch.ones(2), 0, fsdp_world.group)

def test_wrapped_by_the_library(fsdp_world):
    try:
        dist.all_reduce_coalesced([torch.ones(2)])
    except Exception:
        raise OSError("the library's own words") from None

def test_swallowed_on_one_rank(fsdp_world):
    if fsdp_world.rank == 0:
        with pytest.raises(Exception):
            dist.isend(torch.ones(2), 1)
    else:
        dist.all_reduce(torch.ones(2))

def test_split(fsdp_world):
    dist.split_group(split_ranks=[[0], [1]])

def test_after_a_real_fault(fsdp_world):
    if fsdp_world.rank == 0:
        raise ValueError("the real cause")
    __import__("time").sleep(0.5)
    dist.isend(torch.ones(2), 0)

def test_others_are_served(fsdp_world):
    dist.all_reduce(torch.ones(2))
"""


def test_what_the_backend_lacks_is_not_run(tmp_path):
    write(tmp_path, test_lacks=LACKS)
    run = run_pytest(tmp_path, TINY, "--fsdp-device=cpu")
    assert list(run.statuses.values()) == ["not-run"] * 4 + ["failed", "passed"], run.output
    lack = "gloo has no allgather_into_tensor_coalesced for tensors on cpu"
    assert run.cases["test_functional[w2]"]["message"] == lack


@pytest.mark.rare
def test_split_groups_are_logged(tmp_path):
    source = """
    import torch.distributed as dist
    from torch.distributed import distributed_c10d

    def test(fsdp_world, monkeypatch):
        monkeypatch.setattr(fsdp_world.group, "bound_device_id", fsdp_world.device)
        dist.split_group(split_ranks=[[0, 1]] if fsdp_world.rank else [[0], [1]])
    """
    write(tmp_path, test_split=source)
    message = run_pytest(tmp_path, TINY, SIM).cases["test[w2]"]["message"]
    assert re.search(r"different collectives.*rank 1: split_group \(\[\[0, 1\]\]\)", message, re.S)


ANOTHER_DEVICE = """
import pytest, torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from fsdp_conformance.harness.devices.sim import SimDevice

def refuse(*args):
    raise RuntimeError("Allocator for sim is not a DeviceAllocator")

torch.accelerator.empty_cache = torch.accelerator.reset_peak_memory_stats = refuse
SimDevice.race_checker = lambda self: None

class Limited(TorchDispatchMode):
    # torch's own gradient scaler computes a scalar in float64, which is not ours to mend.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for each in filter(torch.is_tensor, tree_leaves(result)):
            if each.device.type == "sim" and each.dtype == torch.float64 and each.dim():
                raise TypeError("this device has no float64")
            if each.device.type == "sim" and each.device.index != torch.distributed.get_rank():
                raise RuntimeError("the device is busy or unavailable")
        return result

@pytest.fixture(autouse=True)
def limited():
    with Limited():
        yield
"""


@pytest.mark.slow
def test_a_device_with_other_limits_is_judged_fairly(tmp_path):
    """It has an allocator of its own, no float64 and no delays, and serves one process."""
    write(tmp_path, another=ANOTHER_DEVICE)
    passing = "memory.peaks,precision.loss_scaling,precision.running_statistics,clip.below_limit"
    clauses = f"--fsdp-clause={passing},stream.training,device.id_beats_current"
    run = run_pytest(tmp_path, *SUITE, SIM, "--fsdp-impl=torch", "-p", "another", clauses)
    reasons = {"stream": "planted race", "device": "exclusive-process mode"}
    for name, case in run.cases.items():
        if reason := reasons.get(name.partition(".")[0]):
            assert (case["status"], reason in case["message"]) == ("not-run", True), case
        else:
            assert case["status"] == "passed", case


LATE_STREAMS = """
import pytest, torch
from torch.utils._python_dispatch import TorchDispatchMode
from fsdp_conformance.harness import Meter, NotRun, expose_races
from fsdp_conformance.harness.devices.sim import SimDevice

class Late(TorchDispatchMode):
    '''A fill on a stream that was held up runs when the host next waits.'''

    def __init__(self, slow_streams):
        super().__init__()
        self.slow_streams, self.busy, self.queued, self.products = slow_streams, set(), [], 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        stream = torch.sim.current_stream().stream_id
        if operator is torch.ops.aten.mm.out:
            self.busy |= {stream} if self.slow_streams(stream) else set()
            return kwargs["out"]
        if operator is torch.ops.aten.fill_.Scalar and stream in self.busy:
            self.queued.append(args)
            return args[0]
        return operator(*args, **kwargs or {})

    def synchronize(self):
        self.busy.clear()
        while self.queued:
            torch.Tensor.fill_(*self.queued.pop())

@pytest.mark.parametrize("slow", ["all", "default", "side"])
def test(fsdp_world, monkeypatch, slow):
    late = Late(lambda stream: slow in ("all", "side" if stream else "default"))
    monkeypatch.delattr(torch.sim, "_sleep")
    monkeypatch.setattr(SimDevice, "race_checker", lambda self: None)
    monkeypatch.setattr(SimDevice, "synchronize", late.synchronize)
    with late, expose_races(fsdp_world.device, 0) as check:
        assert check is None

def test_workspace(fsdp_world, monkeypatch):
    assert Meter(fsdp_world.device).workspace == 0
    mm = torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b: (a.new_empty(1000), mm(a, b))[1])
    assert Meter(fsdp_world.device).workspace == 4000
"""


@pytest.mark.rare
def test_delays_count_only_where_a_planted_race_shows_on_either_stream(tmp_path):
    write(tmp_path, test_late=LATE_STREAMS)
    run = run_pytest(tmp_path, TINY, SIM)
    assert list(run.statuses.values()) == ["passed", "not-run", "not-run", "passed"], run.output


AROUND = """
import torch
import torch.distributed as dist
from fsdp_conformance.harness.probes import collectives
from tinyfsdp.adapter import TinyAdapter

def unseen(call):
    def around(*args, **kwargs):
        listeners, collectives._listeners = collectives._listeners, []
        call(*args, **kwargs)
        collectives._listeners = listeners
    return around

class Gathers(TinyAdapter):
    def __init__(self):
        dist.all_gather_into_tensor = unseen(dist.all_gather_into_tensor)

class Reduces(TinyAdapter):
    def __init__(self):
        dist.reduce_scatter_tensor = unseen(dist.reduce_scatter_tensor)

class NeverReduces(TinyAdapter):
    def __init__(self):
        dist.reduce_scatter_tensor = lambda mine, table, group: mine.copy_(
            table.view(group.size(), -1)[group.rank()]
        )
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("adapter", "status", "cause"),
    [
        ("Gathers", "not-run", "what is gathered reaches the other ranks without"),
        ("Reduces", "not-run", "what is reduced reaches the other ranks without"),
        ("NeverReduces", "failed", "0.00× the model is reduced"),
    ],
)
def test_unseen_traffic_is_told_from_none(tmp_path, adapter, status, cause):
    write(tmp_path, around=AROUND)
    clauses = "--fsdp-clause=comm.full,comm.evaluation,precision.wire_dtypes"
    options = (
        f"--fsdp-impl=around.py:{adapter}",
        clauses,
        "-k",
        "comm or param-fp16-reduce-none-buffer-none",
    )
    run = run_pytest(tmp_path, *SUITE, SIM, *options)
    assert cause in run.cases["comm.full[w2]"]["message"]
    assert run.statuses["comm.full[w2]"] == status
    assert len(run.statuses) > 2
    assert set(run.statuses.values()) <= {status, "passed" if status == "failed" else status}
