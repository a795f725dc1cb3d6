"""Arguments of several classes should reach the module as they are, as should any keyword.

Shows on 1 rank with torch <2.16: FSDP1 Size: tuple
Shows on 1 rank with torch <2.16: FSDP2 Size: tuple
Shows on 1 rank: FSDP1 Batch: dict
Shows on 1 rank: FSDP2 Batch: dict
Shows on 1 rank with torch <2.16: FSDP1 defaultdict: first argument must be callable
Shows on 1 rank with torch >=2.16: FSDP1 defaultdict: dict
Shows on 1 rank with torch <2.16: FSDP2 defaultdict: first argument must be callable
Shows on 1 rank with torch >=2.16: FSDP2 defaultdict: dict
Shows on 1 rank: FSDP1 Counted: field rows is declared with init=False
Shows on 1 rank: FSDP2 Counted: field rows is declared with init=False
Shows on 1 rank: FSDP1 PackedSequence: torch.float32
Shows on 1 rank: FSDP2 PackedSequence: torch.float32
Shows on 1 rank: FSDP1 keyword: _cast_forward_inputs() got multiple values for argument 'dtype'
"""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy, fully_shard

join("sim")


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(4, device="sim"))

    def forward(self, given, dtype=None):
        return str(given.data.dtype) if hasattr(given, "batch_sizes") else type(given).__name__


class Batch(dict):
    pass


@dataclass
class Counted:
    rows: int = field(init=False, default=1)


x = torch.ones(1, device="sim")
shards = {
    "FSDP1": partial(FSDP, mixed_precision=MixedPrecision(torch.bfloat16)),
    "FSDP2": partial(fully_shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16)),
}
packed = nn.utils.rnn.pack_sequence([x])
for name, shard in shards.items():
    for given in (x.shape, Batch(x=x), defaultdict(list, x=x), Counted(), packed):
        attempt(f"{name} {type(given).__name__}", partial(shard(Gain()), given))
attempt("FSDP1 keyword", partial(FSDP(Gain()), x, dtype=torch.float32))
dist.destroy_process_group()
