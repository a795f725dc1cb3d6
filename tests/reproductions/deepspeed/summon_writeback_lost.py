"""An edit of gathered parameters, and then a step on zero gradients.

Shows on 2 ranks: offload: the weight is 5.0 after the edit, and 1.0 after the step
Shows on 2 ranks: bf16: the weight is 5.0 after the edit, and 1.0 after the step
"""

from _setup import BF16, OFFLOAD, Gain, deepspeed, engine_for, ones

for name, config in (("offload", {"zero": OFFLOAD}), ("bf16", BF16)):
    model = Gain()
    engine = engine_for(model, **config)
    with deepspeed.zero.GatheredParameters(model.w, modifier_rank=0):
        model.w.data.fill_(5)
    edited = engine(ones())
    engine.backward(0 * edited.sum())
    engine.step()
    before, after = edited[0].item(), engine(ones())[0].item()
    print(f"{name}: the weight is {before} after the edit, and {after} after the step")
