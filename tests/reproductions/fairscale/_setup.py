"""Starts a rank on the simulator, which stands in for the CUDA device that fairscale needs."""

import atexit
import contextlib
import traceback

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn

join("sim", as_cuda=True)
atexit.register(dist.destroy_process_group)
torch.manual_seed(0)
device = torch.device("sim", rank)

from fairscale.nn import FullyShardedDataParallel  # noqa: E402 - CUDA is redirected first


def fsdp(module, **arguments):
    """A unit, on the device unless it is offloaded."""
    if not arguments.get("move_params_to_cpu"):
        module.to(device)
    return FullyShardedDataParallel(module, compute_device=device, **arguments)


def nested(**arguments):
    """A root with a layer of its own, and an inner unit."""
    return fsdp(nn.Sequential(nn.Linear(4, 4), fsdp(nn.Linear(4, 4), **arguments)), **arguments)


def ones(width=4):
    return torch.ones(3, width, device=device, requires_grad=True)


def train_step(model, optimizer):
    model(ones()).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


@contextlib.contextmanager
def reporting(what):
    """Print the block's error, or the failed line if it has no text."""
    try:
        yield
    except Exception as error:
        print(f"{what} failed: {str(error) or traceback.extract_tb(error.__traceback__)[-1].line}")
