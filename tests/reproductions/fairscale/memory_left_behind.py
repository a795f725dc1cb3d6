"""What stays behind after steps, after a move to the CPU, and after a model is dropped.

Shows on 2 ranks: hooks after each step: [1, 2, 3]
Shows on 2 ranks: after cpu(), the device holds 40 bytes of shard and 80 of whole parameters
Shows on 2 ranks: a dropped model's shard is alive: True
Shows on 2 ranks: without its list of modules, it is alive: False
"""

import gc
import weakref

import torch
from _setup import fsdp, nested, ones, train_step
from torch import nn

model = nested()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
shard, hooks = model.params[0], []
for _ in range(3):
    train_step(model, optimizer)
    hooks.append(len(shard._shard_bwd_hook[1].hooks_dict_ref()))
print(f"hooks after each step: {hooks}")

model.cpu()
left = [each for each in (shard._fp32_shard, model[0].weight) if not each.is_cpu]
part, whole = (each.untyped_storage().size() for each in left)
print(f"after cpu(), the device holds {part} bytes of shard and {whole} of whole parameters")

for what, cut in (("a dropped model's shard", False), ("without its list of modules, it", True)):
    model = fsdp(nn.Linear(4, 4))
    with torch.no_grad():
        model(ones())
    kept = weakref.ref(model.params[0])
    if cut:
        kept()._param_infos.clear()
    del model
    gc.collect()
    print(f"{what} is alive: {kept() is not None}")
