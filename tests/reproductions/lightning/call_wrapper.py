"""Fabric's wrapper rebuilds and casts the arguments, and forbids other derivatives.

Shows on 2 ranks: a range: 'list' object cannot be interpreted as an integer
Shows on 2 ranks: a frozen dataclass: A frozen dataclass was passed
Shows on 2 ranks: the caller's cache after a write: 0.0
Shows on 2 ranks: autograd.grad: The current strategy and precision selection requires you to call
Shows on 2 ranks: past the wrapper: torch.Size([4])
"""

from dataclasses import dataclass

import torch
from _ranks import attempt
from _setup import start


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor


class Layer(torch.nn.Linear):
    def forward(self, x, other=None, cache=None):
        if cache is not None:
            cache.fill_(1)
        return super().forward(x)


model = start("bf16-mixed").setup_module(Layer(4, 4))
x = torch.ones(4, device="sim", requires_grad=True)
attempt("a range", lambda: model(x, range(3)))
attempt("a frozen dataclass", lambda: model(x, Batch(x)))
model(x, cache=(cache := torch.zeros(1, device="sim", dtype=torch.bfloat16)))
print(f"the caller's cache after a write: {cache.item()}")
attempt("past the wrapper", lambda: torch.autograd.grad(model._forward_module(x).sum(), x)[0].shape)
attempt("autograd.grad", lambda: torch.autograd.grad(model(x).sum(), x))
