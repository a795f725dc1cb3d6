"""On FSDP2, `activation_checkpointing` draws other dropout masks in backward, and needs a policy.

The input's gradient is the mask of backward, and the output is that of forward.

Shows on 2 ranks: FSDP1 has the same mask: True
Shows on 2 ranks: FSDP2 has the same mask: False
Shows on 2 ranks: without a policy: 'NoneType' object is not callable
"""

import torch
from _ranks import attempt
from _setup import start, two_layers
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(64))

    def forward(self, x):
        return nn.functional.dropout(x * self.gain)


for version in (1, 2):
    accelerator = start(version, by_class="Block", activation_checkpointing=True)
    model = accelerator.prepare(nn.Sequential(Block()))
    x = torch.ones(64, device="sim", requires_grad=True)
    accelerator.backward((y := model(x)).sum())
    print(f"FSDP{version} has the same mask: {torch.equal(y, x.grad)}")

accelerator = start(2, by_class=None, activation_checkpointing=True)
attempt("without a policy", lambda: accelerator.prepare(two_layers()))
