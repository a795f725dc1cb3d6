"""A backward raises half way, and the model is reset. The next gradient should be 1.

Shows on 2 ranks with torch >=2.13,<2.16: gradient 2.0
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, x, hook):
        (y := x * 1).register_hook(hook)
        return self.w * y


x = torch.ones(4, device="sim", requires_grad=True)
model = fully_shard(Gain())
if hasattr(model, "reset_iter_state"):
    attempt("backward", model(x, lambda grad: 1 / 0).sum().backward)
    model.reset_iter_state()
    model.zero_grad()
    model(x, lambda grad: None).sum().backward()
    print(f"gradient {model.w.grad.to_local()[0].item()}")
dist.destroy_process_group()
