"""What real accelerators do and `sim` does not, each played by a stand-in."""

import configparser
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from fsdp_conformance.harness.cli.first_look import SAMPLES
from fsdp_conformance.harness.controller.stacks import is_waiting
from fsdp_conformance.harness.spec.clauses import AREAS
from support import ROOT, SUITE, command, environment, run_pytest, wait_for, write

TINY, SIM = "--fsdp-impl=tinyfsdp", "--fsdp-device=sim"
TWO = "import pytest\n@pytest.mark.parametrize('n', 'ab')\ndef test(fsdp_world, n): pass"


def first_line(case):
    return case["message"].partition("\n")[0]


# One device for all ranks


def test_ranks_share_one_device_only_when_asked(tmp_path):
    env = {"FSDP_CONFORMANCE_SIM_DEVICES": "1", "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}
    clauses = "memory.peaks,stream.evaluation,hybrid.layout,device.id_beats_current"
    options = (*SUITE, SIM, "--fsdp-impl=torch", f"--fsdp-clause={clauses}")
    alone = run_pytest(tmp_path, *options, env=env)
    assert set(alone.statuses.values()) == {"not-run"}
    assert "--fsdp-share-devices lets ranks share one" in alone.cases["memory.peaks[w2]"]["message"]
    assert alone.report["environment"]["shared_devices"] == ""

    run = run_pytest(tmp_path, *options, "--fsdp-share-devices", "--fsdp-html=page.html", env=env)
    for name, status in run.statuses.items():
        assert status == ("not-run" if name.startswith("device") else "passed"), run.output
    how = run.report["environment"]["shared_devices"]
    assert re.search("share 1 sim device.*NCCL_HOSTID", how)
    assert f"fsdp: shared devices: {how}" in run.output
    assert re.search("verdict: .*shared by ranks", run.output)
    assert how in (tmp_path / "page.html").read_text()


ONE_GPU = """
import dataclasses, os
from fsdp_conformance.harness.devices.base import Inventory
from fsdp_conformance.harness.worker import choosing, hardware

def survey(asked):
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return choosing.Machine(backends=["gloo", "nccl"])
    return choosing.Machine("cuda", Inventory(["cuda-a"], "H100", "nccl"), ["gloo", "nccl"])

def choose(*args, plain=choosing.choose, **kwargs):
    chosen = plain(*args, **kwargs)
    library = hardware.build_simulator(print)
    on_sim = dataclasses.replace(chosen, device="sim", backend="simccl", library=library)
    return on_sim if chosen.device == "cuda" else chosen

hardware.survey, choosing.choose = survey, choose
"""


@pytest.fixture
def one_gpu(tmp_path):
    """An environment in which torch seems to find one GPU, and `sim` then plays it."""
    (site := tmp_path / "site").mkdir()
    write(site, sitecustomize=ONE_GPU)
    variables = {"CUDA_VISIBLE_DEVICES": "0", "FSDP_CONFORMANCE_LEASES": str(tmp_path / "leases")}
    return {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1", **variables}


@pytest.mark.parametrize("device", ["auto", "cpu"])
def test_a_gpu_that_is_not_used_is_hidden_from_the_first_import_on(tmp_path, one_gpu, device):
    library = """
    import os
    from tinyfsdp.adapter import TinyAdapter

    class Looks(TinyAdapter):
        visible = os.environ["CUDA_VISIBLE_DEVICES"]
    """
    test = "def test(fsdp_world): assert fsdp_world.adapter.visible == ''"
    write(tmp_path, looks=library, test_hidden=test)
    options = ("-q", "--fsdp-impl=looks.py:Looks", f"--fsdp-device={device}")
    run = run_pytest(tmp_path, *options, env=one_gpu)
    assert list(run.statuses.values()) == ["passed"], run.output
    assert ("--fsdp-share-devices would run all ranks" in run.output) == (device == "auto")


def test_the_doctor_tries_sharing_beside_one_gpu(tmp_path, one_gpu):
    done = command(tmp_path, "doctor", env=one_gpu)
    assert done.returncode == 0, done.stdout
    assert "ok   sharing: 2 ranks run here over NCCL with --fsdp-share-devices" in done.stdout
    assert "gloo" not in done.stdout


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
    assert re.search(f"ranks cannot start: .*{cause}", first_line(run.cases["test[a-w2]"]))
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


# Freed storage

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


def test_a_deviation_for_freed_storage_holds_however_that_is_reported(tmp_path):
    write(tmp_path, test_faults=FAULTS)
    (tmp_path / "known.toml").write_text(ENTRIES)
    run = run_pytest(tmp_path, TINY, SIM, "--fsdp-expect=known.toml")
    statuses = list(run.statuses.values())
    others = ["failed", "crashed", "failed", "error"]
    assert statuses[0::2] == ["known-deviation"] * 6 + others
    assert statuses[1::2] == ["failed"] * 3 + ["crashed"] * 2 + ["failed"] + others
    aborted = first_line(run.cases["test[watchdog-unknown-w2]"])
    assert re.match("rank 1 was killed by SIGABRT .*, after: .*illegal memory access", aborted)


# Where a rank waits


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


# Jobs


def test_the_gpu_jobs_are_pinned_and_wait_for_no_absent_runner():
    tox = configparser.ConfigParser(interpolation=None)
    tox.read(ROOT / "tox.ini")
    deps = tox["testenv:gpu"].get("deps", tox["testenv"]["deps"])
    assert re.search(r"torch==.*hypothesis~=", deps, re.S)
    ours = (ROOT / ".github/workflows/ci.yml").read_text()
    vendors = (ROOT / "examples/vendor-workflow.yml").read_text()
    assert all("vars.HAS_GPU_RUNNER == 'true'" in each for each in (ours, vendors))
    assert re.search(r"SUITE: (\S+)", vendors)[1].startswith(("./", "git+"))


# A first look


def test_the_first_look_samples_every_area():
    assert {each.partition(".")[0] for sample in SAMPLES.values() for each in sample} == set(AREAS)


@pytest.mark.slow
def test_the_first_look_shares_a_single_gpu(tmp_path, one_gpu):
    done = command(tmp_path, "first-look", "--time=14m", env=one_gpu)
    assert done.returncode == 0, done.stdout
    reports = [json.loads(path.read_text()) for path in tmp_path.glob("first-look/*.json")]
    assert len(reports) == 6
    assert all(report["environment"]["shared_devices"] for report in reports)


def test_a_first_look_that_is_cut_off_keeps_what_it_has(tmp_path):
    program = [Path(sys.executable).with_name("fsdp-conformance"), "first-look", "--output=out"]
    log = tmp_path / "out/device-torch.log"
    with subprocess.Popen(program, cwd=tmp_path, env=environment()) as process:
        try:
            wait_for(lambda: log.exists() and "PASSED" in log.read_text(), seconds=400)
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 2
    summary = (tmp_path / "out/summary.txt").read_text()
    assert re.match(r"doctor: exit code 0.*\ndevice-torch: cut off .* on sim .*passed", summary)
    assert "rest-torch-fsdp2: not started" in summary
    report = json.loads((tmp_path / "out/device-torch.json").read_text())
    assert "the run was interrupted" in report["incomplete"]

    again = command(tmp_path, "first-look", "--output=out")
    assert (again.returncode, "is not empty" in again.stderr) == (4, True)
