"""An fp32 model under bf16, before any step.

Shows on 2 ranks: a weight of 1.001 has a master of 1.000
Shows on 2 ranks: a frozen weight of 1.001 is kept as 1.000
"""

from _setup import BF16, Gain, engine_for, master

model = Gain(1.001)
model.frozen = Gain(1.001).requires_grad_(False)
engine_for(model, **BF16)
print(f"a weight of 1.001 has a master of {master(model.w):.3f}")
print(f"a frozen weight of 1.001 is kept as {model.frozen.w.ds_tensor[0].item():.3f}")
