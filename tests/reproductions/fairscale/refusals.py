"""What the adapter refuses, asked of the library itself.

Shows on 2 ranks: bf16 parameters failed: Expecting FP16 param type
Shows on 2 ranks: float64 parameters failed: Expecting FP16 param type
Shows on 2 ranks: integer parameters failed: Expecting FP16 param type
Shows on 2 ranks: a plain root failed: 'Sequential' object has no attribute 'gather_full_optim
Shows on 2 ranks: the state of two groups failed: Param groups are not supported
Shows on 2 ranks: the state of unflattened units failed: optim state dict requires flatten
Shows on 2 ranks: arguments for the reduction's dtype: ['fp32_reduce_scatter']
"""

import inspect

import torch
from _setup import FullyShardedDataParallel, fsdp, nested, reporting, train_step
from torch import nn

with reporting("bf16 parameters"):
    fsdp(nn.Linear(4, 4).bfloat16())
with reporting("float64 parameters"):
    fsdp(nn.Linear(4, 4).double())
with reporting("integer parameters"):
    fsdp(nn.ParameterList([nn.Parameter(torch.arange(4), requires_grad=False)]))

model = nn.Sequential(nested(), nested())
with reporting("a plain root"):
    model.gather_full_optim_state_dict(torch.optim.Adam(model.parameters()))

for what, flatten, groups in (("two groups", True, 2), ("unflattened units", False, 1)):
    model = nested(flatten_parameters=flatten)
    weights = list(model.parameters())
    optimizer = torch.optim.Adam([{"params": weights[i::groups]} for i in range(groups)])
    train_step(model, optimizer)
    with reporting(f"the state of {what}"):
        model.gather_full_optim_state_dict(optimizer)

names = inspect.signature(FullyShardedDataParallel).parameters
about_dtypes = [name for name in names if "reduce" in name and "process_group" not in name]
print(f"arguments for the reduction's dtype: {about_dtypes}")
