"""On one rank FSDP1 shards nothing, and these uses then go wrong without an error.

Shows on 1 rank: plain differs: False
Shows on 1 rank: transposed differs: True
Shows on 1 rank: penalty differs: True
Shows on 1 rank: outside differs: True
Shows on 1 rank: moved differs: True
Shows on 1 rank: after bfloat16(), the second output has torch.float32
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")
x = torch.ones(3, 4, device="sim", requires_grad=True)


class Parent(nn.Module):
    def __init__(self, transposed, reads_inner):
        super().__init__()
        torch.manual_seed(0)
        weight = torch.randn(4, 4).to("sim") / 2
        self.weight = nn.Parameter(weight.T if transposed else weight)
        self.inner = nn.Linear(4, 4).to("sim")
        self.reads_inner = reads_inner

    def forward(self, x):
        y = self.inner(x @ self.weight).tanh()
        return y + self.inner.weight.sum() if self.reads_inner else y


def plain(model):
    model(x).sum().backward()


def penalty(model):
    (grad,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    grad.square().sum().backward()


def moved(model):
    plain(model)
    model.cpu().to("sim")


def wrapped(model):
    model.inner = FSDP(model.inner, use_orig_params=True)
    return FSDP(model, use_orig_params=True)


def trained(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()
    return model(x).detach()


USES = {"plain": plain, "transposed": plain, "penalty": penalty, "outside": plain, "moved": moved}
for name, backward in USES.items():
    twin, model = (Parent(name == "transposed", name == "outside") for _ in range(2))
    same = torch.allclose(trained(twin, backward), trained(wrapped(model), backward), atol=1e-4)
    print(f"{name} differs: {not same}")

model = FSDP(nn.Embedding(4, 4, device="sim"), use_orig_params=True)
words = torch.zeros(1, dtype=torch.long, device="sim")
model(words).sum().backward()
model.zero_grad()
model.bfloat16()
with torch.no_grad():
    dtypes = [model(words).dtype for _ in range(2)]
print(f"after bfloat16(), the second output has {dtypes[1]}")
dist.destroy_process_group()
