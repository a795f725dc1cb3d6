"""A bf16 parameter beside an fp32 one takes four steps, each too small for bf16 to hold.

Shows on 2 ranks: the bf16 weight is 1.0 without sharding, and 0.99609375 in the engine
"""

import torch
from _setup import Gain, engine_for, ones
from torch import nn


def build():
    model = nn.Sequential(Gain(), Gain().bfloat16())
    still = {"params": [model[0].w], "lr": 0.0}
    return model, torch.optim.SGD([still, {"params": [model[1].w]}], lr=2**-10)


plain, optimizer = build()
engine = engine_for(*build())
for _ in range(4):
    plain(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    engine.backward(engine(ones()).sum())
    engine.step()
alone, sharded = plain[1].w[0].item(), engine(ones())[0].item()
print(f"the bf16 weight is {alone} without sharding, and {sharded} in the engine")
