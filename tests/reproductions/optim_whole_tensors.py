"""Adafactor and Muon should take the plain model's step, or be refused.

Shows on 2 ranks: FSDP1 Adafactor: as the plain model: False
Shows on 2 ranks: FSDP2 Adafactor: aten.pow_.Scalar: in-place operations that require placement
Shows on 1 rank: FSDP1 Adafactor: as the plain model: False
Shows on 1 rank: FSDP2 Adafactor: aten.pow_.Scalar: in-place operations that require placement
Shows on 2 ranks with torch >=2.13: FSDP2 Muon: aten.add_.Tensor: in-place operations that require
"""

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import fully_shard

join("sim")


def stepped(shard, optimizer, rows):
    torch.manual_seed(0)
    model = shard(nn.Linear(8, rows, bias=False).to("sim"))
    x = torch.randn(3, 8).to("sim")
    model(x).square().sum().backward()
    optimizer(model.parameters(), lr=0.1).step()
    return model(x)


def compare(shard, *how):
    same = torch.allclose(stepped(shard, *how), stepped(lambda model: model, *how), atol=1e-3)
    return f"as the plain model: {same}"


attempt("FSDP1 Adafactor", lambda: compare(FSDP, torch.optim.Adafactor, 4))
attempt("FSDP2 Adafactor", lambda: compare(fully_shard, torch.optim.Adafactor, 4))
attempt("FSDP2 Muon", lambda: compare(fully_shard, torch.optim.Muon, 1))
dist.destroy_process_group()
