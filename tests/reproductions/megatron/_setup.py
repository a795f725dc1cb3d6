"""Starts a rank on the simulator, standing in for CUDA, and shards with the defaults."""

import contextlib
import importlib
import os
import sys

import torch
import torch.distributed as dist
from _ranks import join, rank, size
from torch.distributed.device_mesh import init_device_mesh

join("sim", as_cuda=True)
torch.manual_seed(0)

DEVICE = torch.device("sim", rank)
megatron = importlib.import_module("megatron_fsdp")


def shard(model, units, replicas=None, **more):
    shape, names = (size, 1), ("shard", "tensor")
    if replicas:
        shape, names = (replicas, size // replicas, 1), ("replicate", *names)
        more |= {"dp_outer_dim": "replicate", "hybrid_fsdp_group": dist.group.WORLD}
    more.setdefault("device_mesh", init_device_mesh("sim", shape, mesh_dim_names=names))
    return megatron.fully_shard_model(
        model, fsdp_unit_modules=units, dp_shard_dim="shard", tp_dim="tensor", device=DEVICE, **more
    )


def optimize(model, kind=torch.optim.SGD, **settings):
    return megatron.fully_shard_optimizer(kind(model.parameters(), **settings))


def ones(*shape):
    return torch.ones(shape, device=DEVICE, requires_grad=True)


def first(tensor):
    """The first element of this rank's shard."""
    return round(tensor.to_local().flatten()[0].item(), 3)


@contextlib.contextmanager
def printing_errors():
    try:
        yield
    except Exception as error:
        print(f"{type(error).__name__}: {error}")


def finish():
    """Leave together, whatever state an error has left the library in."""
    dist.barrier()
    sys.stdout.flush()
    os._exit(0)
