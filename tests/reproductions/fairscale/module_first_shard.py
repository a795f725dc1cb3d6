"""A model that has run gets new `data`, is moved, or is given another dtype.

Shows on 2 ranks: new data is zero before a forward: True, and after it: False
Shows on 2 ranks: a step after a move is lost in the next forward: True
Shows on 2 ranks: backward in bf16 failed: the tensors of a collective must have the same type
Shows on 2 ranks: the offloaded step failed: Expected all tensors to be on the same device
"""

import torch
from _setup import device, nested, ones, reporting, train_step


def trained(**arguments):
    model = nested(**arguments)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    train_step(model, optimizer)
    return model, optimizer, model.params[0]


model, _, shard = trained()
shard.data = torch.zeros_like(shard)
before = not shard.any()
model(ones())
print(f"new data is zero before a forward: {before}, and after it: {not shard.any()}")

model, optimizer, shard = trained()
model(ones()).sum().backward()
old = shard.detach().cpu()
model.cpu().to(device)
optimizer.step()
assert not torch.equal(shard.cpu(), old)
model(ones())
print(f"a step after a move is lost in the next forward: {torch.equal(shard.cpu(), old)}")

model, optimizer, _ = trained(move_params_to_cpu=True)
model(ones()).sum().backward()
model.to(device).state_dict()
with reporting("the offloaded step"):
    optimizer.step()

model, _, _ = trained()
loss = model.bfloat16()(ones().bfloat16()).sum()
with reporting("backward in bf16"):
    loss.backward()
