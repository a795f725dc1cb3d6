"""Loading a plain model's fp32 state under bf16.

Shows on 2 ranks: loading 5.001 gives a master of 5.000
"""

import torch
from _setup import BF16, Gain, engine_for, master

model = Gain()
engine = engine_for(model, **BF16)
engine.load_module_state_dict({"module": {"w": torch.full((2,), 5.001)}}, fetch_z3_params=True)
engine.optimizer.refresh_fp32_params()
print(f"loading 5.001 gives a master of {master(model.w):.3f}")
