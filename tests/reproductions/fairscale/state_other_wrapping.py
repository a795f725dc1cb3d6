"""The whole optimizer state is loaded under another division into units.

Shows on 2 ranks: loading into one unit failed: Including itself, this model has 1 nested instances
Shows on 2 ranks: shards of [10, 20] elements got moments of [20, 10]
"""

import torch
from _ranks import rank
from _setup import fsdp, reporting, train_step
from torch import nn


def build(inner):
    layers = [nn.Linear(4, 4) for _ in range(3)]
    return fsdp(nn.Sequential(*layers[: 3 - inner], fsdp(nn.Sequential(*layers[3 - inner :]))))


model = build(inner=1)
optimizer = torch.optim.Adam(model.parameters())
train_step(model, optimizer)
whole = model.gather_full_optim_state_dict(optimizer)

single, other = fsdp(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))), build(inner=2)
if rank == 0:
    with reporting("loading into one unit"):
        single.get_shard_from_optim_state_dict(whole)
    state = other.get_shard_from_optim_state_dict(whole)["state"]
    moments = [len(each["exp_avg"]) for each in state.values()]
    print(
        f"shards of {[len(each) for each in other.parameters()]} elements got moments of {moments}"
    )
