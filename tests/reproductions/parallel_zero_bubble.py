"""Four stages on two ranks, each with a unit inside. Every weight should get a gradient of 1.

Shows on 2 ranks: interleaved is right: True
Shows on 2 ranks: zero bubble is right: False
Shows on 2 ranks: without resharding is right: True
Shows on 2 ranks: with only the stage resharded is right: False
"""

import torch
import torch.distributed as dist
from _ranks import join, rank
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

join("sim")
DEVICE = torch.device("sim", rank)
mesh = init_device_mesh("sim", (2, 1), mesh_dim_names=("pipeline", "shard"))


def stage(index, reshards, itself):
    module = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(2)))
    for layer in module:
        nn.init.ones_(layer.weight)
    fully_shard(module[1], mesh=mesh["shard"], reshard_after_forward=reshards)
    fully_shard(module, mesh=mesh["shard"], reshard_after_forward=itself)
    return pipelining.PipelineStage(module, index, 4, DEVICE, group=mesh.get_group("pipeline"))


for name, kind, *reshards in (
    ("interleaved", pipelining.ScheduleInterleaved1F1B, True, None),
    ("zero bubble", pipelining.ScheduleInterleavedZeroBubble, True, None),
    ("without resharding", pipelining.ScheduleInterleavedZeroBubble, False, None),
    ("with only the stage resharded", pipelining.ScheduleInterleavedZeroBubble, False, True),
):
    stages = [stage(rank, *reshards), stage(rank + 2, *reshards)]
    schedule = kind(stages, 4, loss_fn=lambda output, _: output.sum())
    ones = torch.ones(4, 1, device=DEVICE)
    schedule.step(target=ones) if rank else schedule.step(ones)
    weights = [weight for each in stages for weight in each.submod.parameters()]
    grads = [None if each.grad is None else each.grad.to_local().item() for each in weights]
    print(f"{name} is right: {grads == [1.0] * 4}, with {grads}")
dist.destroy_process_group()
