"""Collectives on three ranks give what plain arithmetic on all ranks' inputs gives."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

RANKS = range(3)
# torch 2.13 renamed these two.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def values(rank, size=6, dtype=torch.float32):
    return ((torch.arange(size) + rank) % 4 * 3 + 3).to(dtype)


def mine(*args, **kwargs):
    return values(*args, **kwargs).to("sim")


def everyone(**kwargs):
    return torch.stack([values(rank, **kwargs) for rank in RANKS])


def blank(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="sim")


REDUCTIONS = {
    "SUM": lambda rows: rows.sum(0),
    "AVG": lambda rows: rows.sum(0) / 3,
    "MIN": lambda rows: rows.amin(0),
    "MAX": lambda rows: rows.amax(0),
    "PRODUCT": lambda rows: rows.prod(0),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.half, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(rank, name, dtype):
    op, expected = getattr(dist.ReduceOp, name), REDUCTIONS[name](everyone()).to(dtype)
    everywhere, at_root, shard = (mine(rank, size, dtype) for size in (6, 6, 2))
    dist.all_reduce(everywhere, op)
    dist.reduce(at_root, dst=1, op=op)
    reduce_scatter_single(shard, mine(rank, dtype=dtype), op)
    assert_close(everywhere.cpu(), expected)
    assert_close(at_root.cpu(), expected if rank == 1 else values(rank, dtype=dtype))
    assert_close(shard.cpu(), expected.chunk(3)[rank])


def test_premultiplied_sum(rank):
    for factor in (0.5, torch.tensor([0.5], device="sim")):
        tensor = mine(rank)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert_close(tensor.cpu(), everyone().sum(0) / 2)


@pytest.mark.parametrize("size", [0, 5, 2_000_000])
def test_all_gather_in_place(rank, size):
    full = blank(3, size)
    full[rank] = mine(rank, size)
    all_gather_single(full.view(-1), full[rank])
    assert torch.equal(full.cpu(), everyone(size=size))


def test_lists_of_uneven_tensors(rank):
    gathered, shard = [blank(other) for other in RANKS], blank(rank + 1)
    dist.all_gather(gathered, mine(rank, rank))
    dist.reduce_scatter(shard, list(mine(rank).split([1, 2, 3])))
    assert_close(gathered, [mine(other, other) for other in RANKS])
    assert_close(shard.cpu(), everyone().sum(0).split([1, 2, 3])[rank])


def test_rooted_collectives(rank):
    copied, piece, gathered = mine(rank), blank(6), blank(3, 6)
    dist.broadcast(copied, src=2)
    dist.scatter(piece, [mine(other + 1) for other in RANKS] if rank == 1 else None, src=1)
    dist.gather(mine(rank), list(gathered) if rank == 0 else None, dst=0)
    assert_close([copied, piece], [mine(2), mine(rank + 1)])
    if rank == 0:
        assert_close(gathered.cpu(), everyone())


def test_all_to_all(rank):
    even, listed, uneven = blank(6), blank(3, 2), blank(3 * (rank + 1))
    dist.all_to_all_single(even, mine(rank))
    dist.all_to_all(list(listed), list(mine(rank).chunk(3)))
    dist.all_to_all_single(uneven, mine(rank), [rank + 1] * 3, [1, 2, 3])
    assert_close(listed.cpu(), everyone().chunk(3, dim=1)[rank])
    assert_close(even, listed.flatten())
    assert_close(uneven.cpu(), everyone().split([1, 2, 3], dim=1)[rank].flatten())


@pytest.mark.parametrize("size", [3, 2_000_000])
def test_sends_and_receives_around_a_ring(rank, size):
    after, before = (rank + 1) % 3, (rank - 1) % 3
    first, second, third = blank(3, size)
    receives = [dist.irecv(first, before), dist.irecv(second, before)]
    dist.send(mine(rank, size), after)
    dist.send(-mine(rank, size), after)
    for work in reversed(receives):
        work.wait()
    batch = [dist.P2POp(dist.irecv, third, after), dist.P2POp(dist.isend, mine(rank, size), before)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close([first, -second, third], [mine(other, size) for other in (before, before, after)])


def test_objects(rank):
    gathered, shared = [None] * 3, [f"from {rank}"]
    dist.all_gather_object(gathered, {"rank": [rank] * rank})
    dist.barrier(device_ids=[rank])
    dist.broadcast_object_list(shared, src=1)
    assert gathered == [{"rank": []}, {"rank": [1]}, {"rank": [2, 2]}]
    assert shared == ["from 1"]


def test_work_and_future(rank):
    tensor = mine(rank)
    work = dist.all_reduce(tensor, async_op=True)
    doubled = work.get_future().then(lambda done: done.value()[0] * 2)
    assert work.wait()
    assert work.is_completed()
    assert_close([tensor.cpu(), doubled.wait().cpu() / 2], [everyone().sum(0)] * 2)


@pytest.mark.parametrize("size", [6, 2_000_000])
def test_asynchronous_calls_may_cross_over_groups(rank, size):
    groups, tensors = [dist.new_group(), dist.new_group()], mine(rank, size).repeat(2, 1)
    early = dist.all_reduce(tensors[rank % 2], group=groups[rank % 2], async_op=True)
    dist.all_reduce(tensors[1 - rank % 2], group=groups[1 - rank % 2])
    early.wait()
    assert_close(tensors.cpu(), everyone(size=size).sum(0).repeat(2, 1))
    for group in groups:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("size", [6, 2_000_000])
def test_an_asynchronous_call_returns_and_sends_while_its_rank_is_elsewhere(rank, size):
    side, tensor = dist.new_group(backend="gloo"), mine(rank, size)
    if rank == 0:
        work, arrival = dist.all_reduce(tensor, async_op=True), dist.barrier(async_op=True)
        assert not work.is_completed()
        dist.send(mine(rank), 1)
    elif rank == 1:
        dist.recv(blank(6), 0)
    if rank != 0:
        dist.all_reduce(tensor, async_op=True).wait()
        arrival = dist.barrier(async_op=True)
    dist.barrier(side)
    arrival.wait()
    assert_close(tensor.cpu(), everyone(size=size).sum(0))
    dist.destroy_process_group(side)


def test_a_result_may_be_read_or_freed_without_a_wait(rank):
    read, freed = mine(rank), mine(rank, 100_000)
    dist.all_reduce(freed, async_op=True)
    freed.untyped_storage().resize_(0)
    reused = torch.zeros(100_000, device="sim")
    dist.all_reduce(read, async_op=True)
    assert_close(read.cpu(), everyone().sum(0))
    assert not reused.any()


def test_functional_collectives(rank):
    world = dist.group.WORLD
    summed = functional.all_reduce(mine(rank), "sum", world)
    gathered = functional.all_gather_into_tensor_coalesced([mine(rank), mine(rank, 2)], world)
    shards = functional.reduce_scatter_tensor_coalesced([mine(rank)], "avg", [0], world)
    assert_close(summed.cpu(), everyone().sum(0))
    assert_close(gathered[1].cpu(), everyone(size=2).flatten())
    assert_close(shards[0].cpu(), everyone().mean(0).chunk(3)[rank])


def test_coalescing(rank):
    tensors = [mine(rank), mine(rank, 2)]
    with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_close(torch.cat(tensors).cpu(), torch.cat([everyone(), everyone(size=2)], 1).sum(0))


def test_subgroups_leave_no_threads_or_descriptors(rank):
    def resources():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd")]

    before = resources()
    for members in ([0, 2], [1], [0, 1, 2]):
        group = dist.new_group(members)
        if rank in members:
            tensor = mine(rank)
            dist.all_reduce(tensor, group=group)
            assert_close(tensor.cpu(), everyone()[members].sum(0))
            dist.destroy_process_group(group)
    assert resources() == before


def test_gloo_works_beside_it(rank):
    group, tensor = dist.new_group(backend="gloo"), values(rank)
    dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    dist.destroy_process_group(group)
    assert_close(tensor, everyone().sum(0))


def test_each_call_passes_one_c10d_operator(rank):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        reduce_scatter_single(blank(2), mine(rank), dist.ReduceOp.AVG)
        dist.all_reduce(mine(rank))
    names = [event.name for event in profile.events() if event.name.startswith("c10d::")]
    assert names == ["c10d::_reduce_scatter_base_", "c10d::allreduce_"]


REFUSED = {
    "cpu": (lambda rank: dist.all_reduce(values(rank)), "device type cpu"),
    "cpu-input": (lambda rank: all_gather_single(blank(18), values(rank)), "must be on sim"),
    "strided": (lambda rank: dist.all_reduce(mine(rank)[::2]), "must be contiguous"),
    "wrong-size": (lambda rank: all_gather_single(blank(17), mine(rank)), "3 times the 6"),
    "wrong-dtype": (lambda rank: all_gather_single(blank(18).half(), mine(rank)), "same type"),
    "bitwise": (lambda rank: dist.all_reduce(mine(rank).int(), dist.ReduceOp.BOR), "bitwise"),
    "int16": (lambda rank: dist.all_reduce(mine(rank).short()), "int16"),
    "shared-device": (lambda rank: dist.all_reduce(values(rank).to("sim:0")), "Duplicate device"),
    "sizes-differ": (lambda rank: dist.all_reduce(mine(rank, rank + 1)), "Mismatched collectives"),
    "kinds-differ": (
        lambda rank: dist.broadcast(mine(rank), 0) if rank else dist.all_reduce(mine(rank)),
        "Mismatched collectives",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(rank, name):
    action, message = REFUSED[name]
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        action(rank)


def test_an_absent_rank_is_an_error_not_a_hang(rank):
    group = dist.new_group()
    group._get_backend(torch.device("sim")).set_timeout(timedelta(seconds=0.1))
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="Timed out waiting for rank 1"):
            dist.recv(blank(1), src=1, group=group)
    dist.barrier(device_ids=[rank])
    if rank != 0:
        dist.destroy_process_group(group)
    dist.barrier(device_ids=[rank])
    if rank == 0:
        with pytest.raises(dist.DistNetworkError, match="Connection closed by peer"):
            dist.all_reduce(mine(rank), group=group)
        dist.destroy_process_group(group)
