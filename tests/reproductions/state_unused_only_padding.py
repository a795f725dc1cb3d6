"""An optimizer's state is saved. One unit has never run, and one rank holds only padding.

That rank has no state at all, so the helper makes some up, for the idle unit too.

Shows on 5 ranks: Manually calculated _sharded_numel_padded is incorrect
"""

import os
import threading
from functools import partial

import torch
import torch.distributed as dist
from _ranks import STORE, join, rank
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

join("sim")
shard = partial(FSDP, device_id=rank, use_orig_params=True)


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.idle = shard(nn.Linear(3, 3))
        self.used = nn.Linear(3, 3)  # 9 elements, 3 of alignment, and 3 more.

    def forward(self, x):
        return self.used(x)


model = shard(Outer())
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(3, device="sim")).sum().backward()
optimizer.step()
optimizer.zero_grad()
store = dist.FileStore(f"{STORE}.done")


def leave():
    store.wait(["done"])
    os._exit(0)


# The rank that does not raise waits for the others in an all-gather.
leaving = threading.Thread(target=leave)
leaving.start()
try:
    get_optimizer_state_dict(model, optimizer)
except AssertionError as error:
    print(error, flush=True)
if rank == 0:
    store.set("done", "")
leaving.join()
