"""The one small FSDP case that every contender runs."""

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

CASES = int(os.environ["BENCHMARK_CASES"])


def stamp() -> None:
    with open(os.environ["BENCHMARK_STAMPS"], "a") as stamps:
        print(time.monotonic(), file=stamps)


def case() -> None:
    """Two nested linear layers: forward, backward, summon. Rank 0 notes when it starts."""
    if dist.get_rank() == 0:
        stamp()
    cpu = torch.device("cpu")
    inner = FullyShardedDataParallel(nn.Linear(5, 5), device_id=cpu)
    model = FullyShardedDataParallel(nn.Sequential(inner, nn.Linear(5, 3)), device_id=cpu)
    model(torch.ones(2, 5)).sum().backward()
    with FullyShardedDataParallel.summon_full_params(model):
        assert sum(weight.numel() for weight in model.parameters()) == 48


def add_cases(cls: type) -> None:
    for index in range(CASES):

        def test(self: object) -> None:
            case()

        test.__name__ = f"test_{index}"
        setattr(cls, test.__name__, test)
