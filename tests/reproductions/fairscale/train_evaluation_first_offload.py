"""An offloaded model is evaluated before it is trained.

Shows on 2 ranks: backward failed: 'FlatParameter' object has no attribute '_cpu_grad'
"""

import torch
from _setup import nested, ones, reporting

model = nested(move_params_to_cpu=True).eval()
with torch.no_grad():
    model(ones())
with reporting("backward"):
    model.train()(ones()).sum().backward()
