"""What follows from compiling the model.

Shows on 2 ranks: new gradients held before the first is added: 4 of 4
Shows on 2 ranks: a gradient penalty: torch.compile with aot_autograd does not currently support
"""

import torch
from _ranks import attempt
from _setup import compiled, ones, shard
from torch import nn

model = shard(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(4))))
forward = compiled(model)
x = ones(2, 4).requires_grad_()


def count(grads, _):
    held = sum(hasattr(each, "placements") for each in grads)
    print(f"new gradients held before the first is added: {held} of 4")


output = forward(x)
output.grad_fn.register_hook(count)
output.sum().backward()


def penalise():
    torch.compiler.reset()
    (slope,) = torch.autograd.grad(forward(x).sum(), x, create_graph=True)
    slope.square().sum().backward()


attempt("a gradient penalty", penalise)
