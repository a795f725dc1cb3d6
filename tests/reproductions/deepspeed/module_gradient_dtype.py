"""A bf16 parameter asks for fp32 gradients. Those of 256, 1 and -256 should move it to 0.75.

Shows on 2 ranks: by default: 1.0
Shows on 2 ranks: with grad_accum_dtype: 0.75
"""

import torch
from _setup import BF16, Gain, engine_for, master, ones

wide = {"data_types": {"grad_accum_dtype": "fp32"}}
for name, more in {"by default": {}, "with grad_accum_dtype": wide}.items():
    model = Gain().bfloat16()
    model.w.grad_dtype = torch.float32
    engine = engine_for(model, gradient_accumulation_steps=3, **BF16, **more)
    for grad in (256, 1, -256):
        engine.backward(engine(grad * ones().bfloat16()).sum(), scale_wrt_gas=False)
        engine.step()
    print(f"{name}: {master(model.w)}")
