"""SimpleFSDP on `sim`. It is not compiled unless a script says so."""

import torch
from _ranks import join, size
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.experiments.graph_trainer.simple_fsdp import MixedPrecisionPolicy, data_parallel

join("sim")


def shard(model, dtype=None, replicas=None):
    shape = (replicas, size // replicas) if replicas else (size,)
    mesh = init_device_mesh("sim", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    mode = "hybrid_shard" if replicas else "fully_shard"
    return data_parallel(model, mesh, mode, MixedPrecisionPolicy(dtype, dtype))


def compiled(model):
    return torch.compile(model, backend="aot_eager")


def ones(*shape):
    return torch.ones(shape, device="sim")
