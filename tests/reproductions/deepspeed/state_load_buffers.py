"""Loading a state that only rank 0 has.

Shows on 2 ranks: by rank, weights [5.0, 5.0] and buffers [5.0, 1.0]
"""

import torch
import torch.distributed as dist
from _ranks import rank, size
from _setup import Gain, engine_for, ones

model = Gain()
model.register_buffer("offset", torch.tensor(1.0))
engine = engine_for(model)
state = {} if rank else {"w": torch.full((2,), 5.0), "offset": torch.tensor(5.0)}
engine.load_module_state_dict({"module": state}, strict=rank == 0, fetch_z3_params=True)
seen = [None] * size
dist.all_gather_object(seen, (engine(ones())[-1].item(), model.offset.item()))
weights, buffers = map(list, zip(*seen, strict=True))
print(f"by rank, weights {weights} and buffers {buffers}")
