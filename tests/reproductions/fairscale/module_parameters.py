"""What flat parameters do to a parameter's hook, to Adafactor and to a deep copy.

Shows on 2 ranks: the hook ran 0 times
Shows on 2 ranks: SGD takes the plain model's step: True
Shows on 2 ranks: Adafactor takes the plain model's step: False
Shows on 2 ranks: the copy failed: An non-empty list or tuple argument is needed
"""

import copy

import torch
from _setup import device, fsdp, ones, reporting
from torch import nn

layer, calls = nn.Linear(4, 4).to(device), []
layer.weight.register_hook(calls.append)
fsdp(layer)(ones()).sum().backward()
print(f"the hook ran {len(calls)} times")

x = torch.randn(3, 4).to(device)
for kind in (torch.optim.SGD, torch.optim.Adafactor):
    plain = nn.Linear(4, 4, bias=False).to(device)
    model = fsdp(copy.deepcopy(plain))
    for each in (plain, model):
        each(x).square().sum().backward()
        kind(each.parameters(), lr=0.1).step()
    same = torch.allclose(model.state_dict()["weight"].cpu(), plain.weight.cpu(), atol=1e-5)
    print(f"{kind.__name__} takes the plain model's step: {same}")

with reporting("the copy"):
    copy.deepcopy(fsdp(nn.Linear(4, 4)))
