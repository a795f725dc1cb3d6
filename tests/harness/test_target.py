"""The choices that depend on hardware, made without any."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fsdp_conformance.harness import devices
from fsdp_conformance.harness.target import (
    Machine,
    Target,
    TargetError,
    choose,
    place_ranks,
    shared_shortage,
)

BARE = Machine(backends=["gloo"])


def gpus(count):
    return Machine("cuda", [f"cuda-{i}" for i in range(count)], "H100", "nccl", ["gloo", "nccl"])


def built():
    return "libsim.so"


def no_compiler():
    raise TargetError("install g++")


@pytest.mark.parametrize(
    ("machine", "build", "device", "backend", "reason"),
    [
        (gpus(8), no_compiler, "cuda", "nccl", "found 8 cuda devices"),
        (gpus(2), built, "cuda", "nccl", "found 2 cuda devices"),
        (gpus(1), built, "sim", "simccl", "found only 1 cuda device"),
        (BARE, built, "sim", "simccl", "found no accelerator"),
        (BARE, no_compiler, "cpu", "gloo", "install g++"),
        (Machine(backends=["gloo"], vendor_backend="npu"), built, "cpu", "gloo", "'npu' holds"),
        (Machine("xpu", ["a", "b"], "", "xccl", ["xccl"]), built, "xpu", "xccl", "2 xpu devices"),
    ],
)
def test_auto(machine, build, device, backend, reason):
    target = choose("auto", None, machine, build)
    assert (target.device, target.backend) == (device, backend)
    assert reason in target.reason


@pytest.mark.parametrize(
    ("device", "backend", "machine", "message"),
    [
        ("cuda", None, BARE, "no CUDA GPU"),
        ("tpu", None, gpus(2), "no 'tpu' device.*auto, cuda, sim, cpu"),
        ("sim", None, BARE, "install g"),
        ("cpu", "nccl", gpus(2), "nccl cannot run on cpu"),
        ("auto", "nccl", BARE, "nccl cannot run on cpu"),
        ("cuda", "ncl", gpus(2), "no backend 'ncl'; it has gloo, nccl"),
    ],
)
def test_what_cannot_work_is_refused(device, backend, machine, message):
    with pytest.raises(TargetError, match=message):
        choose(device, backend, machine, no_compiler)


def test_nccl_needs_a_gpu_for_each_rank():
    target = choose("cuda", None, gpus(2), built)
    assert target.shortage(2) is None
    assert "4 ranks need 4 cuda devices, and this machine shows 2" in target.shortage(4)


def test_gloo_shares_gpus():
    target = choose("cuda", "gloo", gpus(1), built)
    assert target.shortage(4) is None
    assert target.devices_for(4) == 1
    assert place_ranks([0], 4) == [0, 0, 0, 0]


def test_ranks_take_the_leased_devices():
    assert place_ranks([2, 5], 2) == [2, 5]
    assert place_ranks([], 3) == [0, 1, 2]


def test_pools_are_counted_by_devices_and_else_by_cores():
    assert choose("cuda", None, gpus(8), built).pools(2, cores=96) == 4
    assert choose("cuda", None, gpus(2), built).pools(4, cores=96) == 1
    assert choose("sim", None, BARE, built).pools(2, cores=6) == 3


@pytest.mark.parametrize(("backend", "bound"), [("nccl", torch.device("cuda:5")), ("gloo", None)])
def test_a_rank_binds_its_gpu_before_it_joins(monkeypatch, backend, bound):
    calls = mock.Mock()
    calls.attach_mock(mock.create_autospec(torch.distributed.init_process_group), "join")
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.bind)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.join)
    target = choose("cuda", backend, gpus(8), built)
    assert devices.join(target, 5, 1, 2, torch.distributed.HashStore()) == torch.device("cuda:5")
    bind, join = calls.mock_calls
    assert bind == mock.call.bind(5)
    assert join.args == (backend,)
    assert (join.kwargs["rank"], join.kwargs["world_size"]) == (1, 2)
    assert join.kwargs["device_id"] == bound


def test_gpus_are_named_by_uuid_so_that_leases_ignore_their_numbering(monkeypatch):
    cards = [SimpleNamespace(uuid=uuid, name="H100") for uuid in ("b7", "a3")]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    machine = devices.survey()
    assert (machine.devices, machine.default_backend) == (["cuda-b7", "cuda-a3"], "nccl")


@pytest.mark.parametrize(
    ("device", "shown", "counts", "short"),
    [
        ("cuda", ["ab", "cd"], [2, 2], False),
        ("cuda", ["abcd", "abcd"], [2, 2], False),
        ("cuda", ["a", "a"], [1, 0], False),
        ("cuda", ["a", "a"], [1, 1], True),
        ("cuda", ["ab", "cd", "cd"], [2, 2, 1], True),
        ("xpu", ["ab", "ab"], [2, 2], False),
    ],
)
def test_nodes_compete_only_for_the_devices_that_they_share(device, shown, counts, short):
    targets = [Target(device, "gloo", "", list(each)) for each in shown]
    assert bool(shared_shortage(targets, counts)) == short
