"""Byte counts are exact, and freed memory cannot be touched."""

import gc

import pytest
import torch
import torch.distributed as dist


def start_counting():
    gc.collect()
    torch.accelerator.reset_peak_memory_stats()
    base = torch.accelerator.memory_allocated()
    return lambda: (
        torch.accelerator.memory_allocated() - base,
        torch.sim.max_memory_allocated() - base,
    )


def test_live_and_peak_bytes(sim):
    live_and_peak = start_counting()
    first = torch.ones(7, device=sim)
    second = first[1:].double().exp()
    assert live_and_peak() == (28 + 48, 28 + 48 + 48)
    del first
    torch.sim.reset_peak_memory_stats()
    assert live_and_peak() == (second.nbytes, second.nbytes)


def test_each_device_counts_its_own(sim):
    live_and_peak = start_counting()
    before = torch.sim.memory_allocated("sim:1")
    elsewhere = torch.ones(5, device="sim:1") + 1
    elsewhere.resize_(6)
    assert live_and_peak() == (0, 0)
    assert torch.sim.memory_allocated(1) - before == 24


def test_host_temporaries_do_not_count(sim):
    square = torch.ones(8, 8, dtype=torch.float16, device=sim)
    live_and_peak = start_counting()
    product = square @ square
    assert live_and_peak() == (product.nbytes, product.nbytes)


def test_collectives_allocate_nothing(rank):
    shard, full = torch.ones(4, device="sim"), torch.ones(12, device="sim")
    live_and_peak = start_counting()
    dist.all_gather(list(full.chunk(3)), shard)
    dist.all_reduce(full, dist.ReduceOp.AVG)
    assert live_and_peak() == (0, 0)


def test_new_memory_reads_as_nan(sim):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert torch.empty(3, dtype=dtype, device=sim).isnan().all()


def test_storage_resizing_keeps_views_and_contents(sim):
    live_and_peak = start_counting()
    whole = torch.arange(4.0, device=sim)
    tail = whole[2:]
    whole.untyped_storage().resize_(32)
    assert tail.tolist() == [2.0, 3.0]
    whole.untyped_storage().resize_(0)
    assert live_and_peak() == (0, 48)
    whole.untyped_storage().resize_(16)
    whole.fill_(5)
    assert tail.tolist() == [5.0, 5.0]


TOUCHES = {
    "read": lambda freed: freed + 1,
    "write": lambda freed: freed.zero_(),
    "copy-out": lambda freed: freed.cpu(),
    "copy-in": lambda freed: freed.copy_(torch.ones(4)),
    "in-a-list": lambda freed: torch.cat([freed, freed]),
    "collective": dist.all_reduce,
}


@pytest.mark.parametrize("name", TOUCHES)
def test_touching_freed_storage_raises(sim, name):
    freed = torch.ones(4, device=sim)
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        TOUCHES[name](freed)


def test_freed_tensor_can_be_printed(sim):
    parameter = torch.nn.Parameter(torch.ones(4, device=sim))
    assert "[1., 1., 1., 1.]" in repr(parameter)
    parameter.untyped_storage().resize_(0)
    assert "<freed storage>, size=(4,)" in repr(parameter)


def test_pinned_memory(sim):
    live_and_peak = start_counting()
    plain = torch.arange(4.0)
    pinned = plain.pin_memory()
    assert live_and_peak() == (0, 0)
    assert (plain.is_pinned(), pinned.is_pinned(), pinned[2:].is_pinned()) == (False, True, True)
    assert torch.empty(3, pin_memory=True).is_pinned()
    assert torch.equal(pinned.to(sim, non_blocking=True).to("cpu", non_blocking=True), plain)
