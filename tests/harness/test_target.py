"""The choices that depend on hardware, made without any."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fsdp_conformance.harness import Inventory
from fsdp_conformance.harness.protocol.target import (
    Target,
    TargetError,
    place_ranks,
    shared_shortage,
)
from fsdp_conformance.harness.worker import hardware
from fsdp_conformance.harness.worker.choosing import Machine, choose

BARE = Machine(backends=["gloo"])
XPU = Machine("xpu", Inventory(["a"], "", "xccl"), ["gloo", "xccl"])
NO_BACKEND = Machine("hpu", Inventory(["a", "b"]), ["gloo"])


def gpus(count):
    names = [f"cuda-{i}" for i in range(count)]
    return Machine("cuda", Inventory(names, "H100", "nccl", True, True), ["gloo", "nccl"])


def built():
    return "libsim.so"


def no_compiler():
    raise TargetError("install g++")


@pytest.mark.parametrize(
    ("machine", "build", "device", "backend", "reason"),
    [
        (gpus(8), no_compiler, "cuda", "nccl", "found 8 cuda devices"),
        (gpus(2), built, "cuda", "nccl", "found 2 cuda devices"),
        (gpus(1), built, "sim", "simccl", "only 1 cuda device, on which --fsdp-share-devices"),
        (NO_BACKEND, built, "sim", "simccl", "2 hpu devices, which gloo does not serve"),
        (BARE, built, "sim", "simccl", "found no accelerator"),
        (BARE, no_compiler, "cpu", "gloo", "install g++"),
        (Machine(backends=["gloo"], vendor_backend="npu"), built, "cpu", "gloo", "'npu' holds"),
        (
            Machine("xpu", Inventory(["a", "b"], "", "xccl"), ["xccl"]),
            built,
            "xpu",
            "xccl",
            "2 xpu devices",
        ),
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
        ("xpu", "gloo", XPU, "gloo cannot move tensors on xpu"),
        ("hpu", None, NO_BACKEND, "gloo cannot move tensors on hpu"),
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


def test_a_shortage_points_to_sharing_only_where_that_works():
    assert choose("cuda", None, gpus(1), built).shortage(2).endswith("lets ranks share one")
    assert choose("xpu", None, XPU, built).shortage(2).endswith("this machine shows 1")
    with pytest.raises(TargetError, match="works over nccl, and xpu devices use xccl"):
        choose("xpu", None, XPU, built, share=True)


def test_ranks_pose_as_hosts_only_where_they_must_share():
    assert choose("auto", None, gpus(1), built, share=True).backend == "nccl"
    target = choose("auto", None, gpus(2), built, share=True)
    assert target.shortage(4) is None
    assert target.rank_environment(1, 2, across_nodes=False) == {}
    assert target.rank_environment(1, 2, across_nodes=True)
    ranks = [target.rank_environment(rank, 4, across_nodes=False) for rank in range(4)]
    assert len({each["NCCL_HOSTID"] for each in ranks}) == 4
    assert {(each["NCCL_NET"], each["NCCL_IB_DISABLE"]) for each in ranks} == {("Socket", "1")}


def test_the_allocator_model_is_refused_off_sim():
    with pytest.raises(TargetError, match="is for sim, and the device is cuda"):
        choose("auto", None, gpus(2), built, caching_allocator=True)


def test_ranks_take_the_leased_devices():
    assert place_ranks([2, 5], 2) == [2, 5]
    assert place_ranks([], 3) == [0, 1, 2]


def test_pools_are_counted_by_devices_and_else_by_cores():
    assert choose("cuda", None, gpus(8), built).pools(2, cores=96) == 4
    assert choose("cuda", None, gpus(2), built).pools(4, cores=96) == 1
    assert choose("sim", None, BARE, built).pools(2, cores=6) == 3


@pytest.mark.parametrize("backend", ["nccl", "gloo"])
def test_a_rank_takes_its_gpu_before_it_joins_and_binds_no_group_to_it(monkeypatch, backend):
    calls = mock.Mock()
    calls.attach_mock(mock.create_autospec(torch.distributed.init_process_group), "join")
    monkeypatch.setattr(torch.accelerator, "set_device_index", calls.bind)
    monkeypatch.setattr(torch.distributed, "init_process_group", calls.join)
    target = choose("cuda", backend, gpus(8), built)
    device = hardware.join(target, 5, 1, 2, torch.distributed.HashStore())
    assert device.torch_device == torch.device("cuda:5")
    bind, join = calls.mock_calls
    assert bind == mock.call.bind(5)
    assert join.args == (backend,)
    assert (join.kwargs["rank"], join.kwargs["world_size"]) == (1, 2)
    assert "device_id" not in join.kwargs


def survey(monkeypatch, *uuids):
    cards = [SimpleNamespace(uuid=uuid, name="H100", pci_bus_id=7) for uuid in uuids]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
    return hardware.survey().inventory


def test_gpus_with_one_uuid_get_names_of_their_own(monkeypatch):
    assert len(set(survey(monkeypatch, "00", "00").names)) == 2


def test_gpus_are_named_by_uuid_so_that_leases_ignore_their_numbering(monkeypatch):
    found = survey(monkeypatch, "b7", "a3")
    assert (found.names, found.backend) == (["cuda-b7", "cuda-a3"], "nccl")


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
    targets = [
        Target(device, "gloo", "", list(each), unique_names=device == "cuda") for each in shown
    ]
    assert bool(shared_shortage(targets, counts)) == short
