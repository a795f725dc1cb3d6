"""The device's memory late in a backward under CPU offload.

Shows on 2 ranks: each further layer keeps 1.0 gradient shards on the device
"""

import torch
from _ranks import size
from _setup import fsdp, ones
from torch import nn

WIDTH = 63
offload = {"move_params_to_cpu": True, "bucket_cap_mb": 0}


def held_late(depth):
    layers = [fsdp(nn.Linear(WIDTH, WIDTH), **offload) for _ in range(depth)]
    model = fsdp(nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers), **offload)
    x, held = ones(WIDTH), []
    start = torch.cuda.memory_allocated()
    x.register_hook(lambda _: held.append(torch.cuda.memory_allocated() - start))
    model(x).sum().backward()
    return held[0]


shards = (held_late(8) - held_late(4)) / 4 / (4 * WIDTH * (WIDTH + 1) / size)
print(f"each further layer keeps {shards:.1f} gradient shards on the device")
