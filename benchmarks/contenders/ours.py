"""This project's harness."""

import os

import pytest
import torch
import torch.distributed as dist
from workload import CASES, case, stamp


@pytest.mark.parametrize("index", range(CASES))
def test_case(fsdp_world, index):
    case()


@pytest.mark.parametrize("index", range(min(CASES, 10)))
def test_crash(fsdp_world, index):
    if fsdp_world.rank == 0:
        stamp()
        os.abort()
    fsdp_world.gather(None)


@pytest.mark.parametrize("index", range(min(CASES, 10)))
def test_deadlock(fsdp_world, index):
    """By turns, the peer is in another collective or has finished."""
    if fsdp_world.rank == 0:
        stamp()
        dist.all_reduce(torch.ones(3))
    elif index % 2:
        dist.broadcast(torch.ones(3), 0)
