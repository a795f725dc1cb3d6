"""A whole checkpoint leaves buffers on the device, and a sharded one needs optimizer state.

Shows on 2 ranks: saved weight on cpu, saved buffer on sim
Shows on 2 ranks: resuming plain SGD: `optim_state_dict` must have the keys "state"
"""

import torch
from _ranks import STORE, attempt
from _setup import start, step, trainable

fabric, model = start(state_dict_type="full"), torch.nn.Linear(8, 8)
model.register_buffer("mask", torch.ones(2))
fabric.save(f"{STORE}.whole", {"model": fabric.setup_module(model)})
saved = torch.load(f"{STORE}.whole")["model"]
print(f"saved weight on {saved['weight'].device.type}, saved buffer on {saved['mask'].device.type}")

fabric = start()
step(fabric, **(state := trainable(fabric, torch.optim.SGD)))
fabric.save(f"{STORE}.sharded", state)
attempt("resuming plain SGD", lambda: fabric.load(f"{STORE}.sharded", state))
