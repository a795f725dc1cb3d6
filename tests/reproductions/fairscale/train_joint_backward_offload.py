"""One backward over two forwards, under CPU offload and under mixed precision.

Shows on 2 ranks: backward under move_params_to_cpu failed: assert self.has_full_params
Shows on 2 ranks: backward under mixed_precision failed: assert self.has_full_params
"""

from _setup import nested, ones, reporting

for option in ("move_params_to_cpu", "mixed_precision"):
    model = nested(**{option: True})
    loss = model(ones()).sum() + model(ones()).sum()
    with reporting(f"backward under {option}"):
        loss.backward()
