"""Small programs with a race, each beside the ways to mend it."""

import pytest
import torch
import torch.distributed as dist

from fsdp_conformance.simulator import check_races


def order(how, first, second):
    """Make later work of `second` wait for `first`, or only seem to."""
    if how == "stream":
        second.wait_stream(first)
    elif how == "event":
        second.wait_event(first.record_event())
    elif how == "third stream":
        third = torch.Stream(first.device)
        third.wait_stream(first)
        second.wait_stream(third)
    elif how == "host":
        first.synchronize()
    elif how == "device":
        torch.accelerator.synchronize()
    elif how == "item":
        with first:
            torch.ones(1, device=first.device).item()
    elif how == "backwards":
        first.wait_stream(second)
    elif how == "other stream synchronised":
        second.synchronize()


ORDERED = ["stream", "event", "third stream", "host", "device", "item"]
UNORDERED = ["nothing", "backwards", "other stream synchronised"]


def read(tensor):
    return tensor.sum()


def write(tensor):
    return tensor.fill_(2)


@pytest.mark.parametrize("how", ORDERED + UNORDERED)
@pytest.mark.parametrize("kinds", ["write read", "read write", "write write", "read read"])
def test_two_streams(sim, kinds, how):
    earlier, later = (globals()[kind] for kind in kinds.split())
    x, first, second = torch.ones(4, device=sim), torch.Stream(sim), torch.Stream(sim)
    with check_races() as check:
        with first:
            earlier(x)
        order(how, first, second)
        with second:
            later(x)
    assert len(check.races) == (how in UNORDERED and "write" in kinds), check.races
    for race in check.races:
        assert all(f"in {kind}" in race for kind in kinds.split())
        assert all(
            f"stream {each.stream_id} at test_sim_races.py" in race for each in (first, second)
        )


def test_an_event_covers_only_what_came_before_it(sim):
    x, side = torch.ones(4, device=sim), torch.Stream(sim)
    with check_races() as check:
        event = side.record_event()
        with side:
            write(x)
        event.wait()
        read(x)
    assert len(check.races) == 1


@pytest.mark.parametrize(
    ("mine", "yours", "races"),
    [
        (slice(0, 4), slice(4, 8), 0),
        (slice(0, 5), slice(4, 8), 1),
        (slice(0, 8, 2), slice(1, 8, 2), 0),
        (slice(0, 8, 2), slice(1, 8, 3), 1),
    ],
)
def test_only_shared_bytes_conflict(sim, mine, yours, races):
    x = torch.ones(8, device=sim)
    with check_races() as check:
        write(x[mine])
        with torch.Stream(sim):
            write(x[yours])
    assert len(check.races) == races


@pytest.mark.parametrize("free", ["del", "resize"])
@pytest.mark.parametrize("remedy", ["nothing", "wrong record", "record", "wait", "late wait"])
def test_memory_freed_under_another_stream(sim, remedy, free):
    home, side = torch.accelerator.current_stream(), torch.Stream(sim)
    with check_races() as check:
        x = torch.ones(4, device=sim)
        side.wait_stream(home)
        with side:
            read(x)
        if "record" in remedy:
            x.record_stream(side if remedy == "record" else home)
        if remedy == "wait":
            home.wait_stream(side)
        if free == "resize":
            x.untyped_storage().resize_(0)
        del x
        if remedy == "late wait":
            home.wait_stream(side)
        torch.zeros(4, device=sim)
    assert len(check.races) == (remedy in ("nothing", "wrong record")), check.races
    for race in check.races:
        assert race.startswith("memory was freed at ")
        assert "test_memory_freed_under_another_stream" in race.partition(" while")[0]
        assert "in read" in race


@pytest.mark.parametrize("waits", [False, True])
def test_new_memory_is_safe_only_on_its_own_stream(sim, waits):
    side = torch.Stream(sim)
    with check_races() as check:
        read(torch.ones(4, device=sim))
        fresh = torch.empty(4, device=sim)
        if waits:
            side.wait_stream(torch.accelerator.current_stream())
        with side:
            write(fresh)
    assert len(check.races) == (not waits)


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("direction", ["to host", "to device"])
def test_the_host_and_an_asynchronous_copy(sim, direction, pinned, waits):
    x, host = torch.ones(4, device=sim), torch.ones(4, pin_memory=pinned)
    with check_races() as check:
        target, source = (host, x) if direction == "to host" else (x, host)
        target.copy_(source, non_blocking=True)
        host.view(2, 2).detach()[0]
        if waits:
            torch.accelerator.synchronize()
        (read if direction == "to host" else write)(host)
    assert bool(check.races) == (pinned and not waits), check.races
    assert all("on the host" in race for race in check.races)


@pytest.mark.parametrize("waits", [False, True])
def test_an_asynchronous_collective(rank, waits):
    x = torch.ones(4, device="sim")
    with check_races() as check:
        work = dist.all_reduce(x, async_op=True)
        if waits:
            work.wait()
        read(x)
        work.wait()
        dist.all_reduce(x)
        read(x)
    assert len(check.races) == (not waits), check.races
    assert all("c10d::allreduce_" in race for race in check.races)


def test_autograd_orders_its_own_streams(sim):
    weight, side = torch.ones(4, device=sim, requires_grad=True), torch.Stream(sim)
    home = torch.accelerator.current_stream()
    with check_races() as check:
        with side:
            hidden = weight.exp()
        home.wait_stream(side)
        (3 * hidden).sum().backward()
        read(weight.grad)
    assert check.races == []
    assert len({each.stream for each in check.operations}) == 2


def test_concurrency_can_be_asked_about(sim):
    x, y, side = torch.ones(4, device=sim), torch.ones(4, device=sim), torch.Stream(sim)
    with check_races() as check:
        write(x)
        with side:
            write(y)
        torch.accelerator.current_stream().wait_stream(side)
        write(y)
    first, beside, last = check.operations
    assert check.concurrent(first, beside)
    assert not check.concurrent(first, last)
    assert not check.concurrent(last, beside)


def test_an_exception_passes_through_a_check(sim):
    def fail():
        x = torch.ones(4, device=sim)
        with torch.Stream(sim):
            read(x)
        return [x.exp(), 1 / 0]

    with pytest.raises(ZeroDivisionError), check_races():
        fail()
    with check_races() as check:
        read(torch.ones(4, device=sim))
    assert check.races == []
