"""The first forward runs under `inference_mode`.

Shows on 2 ranks: the buffer is an inference tensor: True
Shows on 2 ranks: the next forward failed: assert p_tmp.grad_fn is not None
"""

import torch
from _setup import nested, ones, reporting

model = nested()
with torch.inference_mode():
    model(ones())
print(f"the buffer is an inference tensor: {model.params[0]._full_param_padded.is_inference()}")
with reporting("the next forward"):
    model(ones())
