"""What is done to a sharded module does not reach the library's buffers.

Shows on 2 ranks: the output after new data of zeros: 4.0
Shows on 2 ranks: the output in bf16 after zeroing the weights: 4.0
Shows on 2 ranks: and after install_optimized_model_weights: 0.0
Shows on 2 ranks: the second gradient after the module's zero_grad: 2.0, not 1.0
Shows on 2 ranks: Could not retrieve a reference to MegatronFSDP
Shows on 2 ranks: the output after a move and a step to zero: 4.0
Shows on 2 ranks: 'DTensor' object has no attribute 'orig_param'
Shows on 2 ranks: shape '[]' is invalid for input of size
Shows on 2 ranks: after cpu(), the shards' buffer is on: sim
"""

import torch
from _setup import DEVICE, finish, first, megatron, ones, optimize, printing_errors, shard
from torch import nn


def build(dtype=torch.float32):
    plain = nn.Linear(4, 4, bias=False, dtype=dtype)
    nn.init.ones_(plain.weight)
    masters = None if dtype == torch.float32 else torch.float32
    policy = megatron.MixedPrecisionPolicy(main_params_dtype=masters)
    return shard(plain, [nn.Linear], mixed_precision_policy=policy)


@torch.no_grad()
def output(model, dtype=torch.float32):
    return model(ones(4).to(dtype))[0].item()


model = build()
model.module.weight.data = model.module.weight.data * 0
print(f"the output after new data of zeros: {output(model)}")

model = build(torch.bfloat16)
model.module.weight.detach().zero_()
print(f"the output in bf16 after zeroing the weights: {output(model, torch.bfloat16)}")
model.install_optimized_model_weights()
print(f"and after install_optimized_model_weights: {output(model, torch.bfloat16)}")

model = build()
for _ in range(2):
    model.zero_grad()
    model(ones(4)).sum().backward()
second = first(model.module.weight.grad)
print(f"the second gradient after the module's zero_grad: {second}, not 1.0")

model = build()
model.load_state_dict({name: each / 2 for name, each in model.state_dict().items()}, assign=True)
with printing_errors():
    optimize(model)

model = build()
optimizer = optimize(model, lr=1)
model(ones(4)).sum().backward()
model.cpu().to(DEVICE)
optimizer.step()
print(f"the output after a move and a step to zero: {output(model)}")

model = build().to(DEVICE)
with printing_errors():
    model(ones(4)).sum().backward()

(group,) = build().cpu().param_and_grad_buffer.parameter_groups
print(f"after cpu(), the shards' buffer is on: {group.model_weight_buffer.data.device.type}")

model = build()
output(model)
with printing_errors():
    output(model.to(DEVICE))
finish()
