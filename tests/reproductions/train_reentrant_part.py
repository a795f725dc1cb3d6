"""A reentrant checkpoint covers the second of a unit's two layers.

Shows on 2 ranks: use_orig_params=False: the first layer's backward finds a weight of 0 bytes
Shows on 2 ranks: use_orig_params=True: the first layer's backward finds a weight of 0 bytes
Shows on 1 rank: in bf16: the first layer's backward finds a weight of 0 bytes
"""

import torch
import torch.distributed as dist
from _ranks import join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision
from torch.utils.checkpoint import checkpoint

join()


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        storage = self.first.weight.untyped_storage()

        def stop(grad):
            raise RuntimeError(
                f"the first layer's backward finds a weight of {storage.size()} bytes"
            )

        hidden = self.first(x).tanh()
        hidden.register_hook(stop)  # Reading a freed weight could end the process.
        return checkpoint(self.second, hidden, use_reentrant=True)


settings = {
    "use_orig_params=False": {},
    "use_orig_params=True": {"use_orig_params": True},
    "in bf16": {"mixed_precision": MixedPrecision(torch.bfloat16)},
}
for name, options in settings.items():
    model = FSDP(Pair(), device_id=torch.device("cpu"), **options)
    try:
        model(torch.ones(1, 2)).sum().backward()
    except RuntimeError as error:
        print(f"{name}: {error}")
dist.barrier()
dist.destroy_process_group()
