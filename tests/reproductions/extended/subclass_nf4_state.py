"""FSDP2's full state dict of an NF4 weight is saved, and loaded with torch's defaults.

Shows on 2 ranks: torch.load: Weights only load failed
"""

import io

import torch
import torch.distributed as dist
from _ranks import attempt, join
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import to_nf4

join("sim")
layer = nn.Linear(32, 32, bias=False, device="sim")
layer.weight = nn.Parameter(to_nf4(layer.weight.detach(), 16, 4), requires_grad=False)
state = get_model_state_dict(fully_shard(layer), options=StateDictOptions(full_state_dict=True))
torch.save(state, file := io.BytesIO())
attempt("torch.load", lambda: torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
dist.destroy_process_group()
