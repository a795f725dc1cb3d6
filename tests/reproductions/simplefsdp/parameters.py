"""What becomes of parameters that are not plain.

Shows on 2 ranks: parameters of a tied model: 1 before, 2 after
Shows on 2 ranks: calls of a parameter's hook: 0
Shows on 2 ranks: 257 under bf16: 256
Shows on 2 ranks: a scalar: Expected tensor.dim() > 0
Shows on 2 ranks: a step with an empty parameter: aten._foreach_add_.List got mixed torch.Tensor
"""

import torch
from _ranks import attempt
from _setup import ones, shard
from torch import nn


def holding(value):
    layer = nn.Linear(4, 4)
    layer.extra = nn.Parameter(value, requires_grad=value.is_floating_point())
    return layer


tied = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
tied[1].weight = tied[0].weight
before = len(list(tied.parameters()))
print(f"parameters of a tied model: {before} before, {len(list(shard(tied).parameters()))} after")

calls, hooked = [], nn.Linear(4, 4)
hooked.weight.register_hook(calls.append)
shard(hooked)(ones(4)).sum().backward()
print(f"calls of a parameter's hook: {len(calls)}")

print(f"257 under bf16: {int(shard(holding(torch.tensor([257, 257])), torch.bfloat16).extra[0])}")

attempt("a scalar", lambda: shard(holding(torch.tensor(1.0))))

model = shard(holding(torch.empty(0))).to("sim")
(model(ones(4)).sum() + model.extra.sum()).backward()
attempt("a step with an empty parameter", torch.optim.SGD(model.parameters(), foreach=True).step)
