"""One backward over two forwards, under CPU offload.

Shows on 2 ranks: backward failed: assert self.has_full_params
"""

from _setup import nested, ones, reporting

model = nested(move_params_to_cpu=True)
loss = model(ones()).sum() + model(ones()).sum()
with reporting("backward"):
    loss.backward()
