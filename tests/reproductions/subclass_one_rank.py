"""FSDP2 gathers a subclass of two inner tensors, in a group of one rank.

Shows on 1 rank with torch <2.16: forward: not enough values to unpack (expected 2, got 1)
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch.distributed.fsdp import fully_shard

from fsdp_conformance.models.quantised import Frozen

join("sim")
layer = fully_shard(Frozen(4, plain=False).to("sim"))
attempt("forward", lambda: layer(torch.ones(1, 4, device="sim")).shape)
dist.destroy_process_group()
