"""Starts a rank on the simulator, which stands in for CUDA, and shards with the library's defaults.

Arguments of every script: rank, world size, and a path for the rendezvous file.
"""

import contextlib
import importlib
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from fsdp_conformance import simulator

rank, size = int(sys.argv[1]), int(sys.argv[2])
simulator.install(simulator.build(print), device_count=size)
simulator.stand_in_for_cuda()
torch.accelerator.set_device_index(rank)
dist.init_process_group(simulator.BACKEND, f"file://{sys.argv[3]}", rank=rank, world_size=size)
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
