"""On FSDP1 under mixed precision, the state dict for the CPU leaves buffers on the device.

Shows on 2 ranks: mixed_precision=no: weight on cpu, buffer on cpu
Shows on 2 ranks: mixed_precision=bf16: weight on cpu, buffer on sim
"""

import torch
from _setup import start, two_layers

for precision in ("no", "bf16"):
    accelerator, model = start(1, precision, by_class=None), two_layers()
    model.register_buffer("mask", torch.ones(2))
    state = accelerator.get_state_dict(accelerator.prepare(model))
    if accelerator.is_main_process:
        weight, buffer = (state[name].device.type for name in ("0.weight", "mask"))
        print(f"mixed_precision={precision}: weight on {weight}, buffer on {buffer}")
