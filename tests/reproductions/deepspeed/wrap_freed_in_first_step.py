"""A reuse distance under which parameters are to stay gathered until backward.

Shows on 2 ranks: gathered after the forward of each step: [False, True, True]
"""

from _setup import Gain, engine_for, ones

model = Gain()
engine = engine_for(model, zero={"stage3_max_reuse_distance": 10**9})
gathered = []
for _ in range(3):
    loss = engine(ones()).sum()
    gathered.append(model.w.numel() > 0)
    engine.backward(loss)
    engine.step()
print(f"gathered after the forward of each step: {gathered}")
