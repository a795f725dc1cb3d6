"""Replicas exchange whole gradients, and only then scatter them.

Shows on 4 ranks: backward of 64 elements: all_reduce of 64, reduce_scatter_tensor of 64
"""

from _setup import ones, shard
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

seen = []


class Reductions(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if op.namespace == "_c10d_functional" and "reduce" in op.__name__:
            seen.append(f"{op.overloadpacket.__name__} of {args[0].numel()}")
        return op(*args, **(kwargs or {}))


loss = shard(nn.Linear(8, 8, bias=False), replicas=2)(ones(8)).sum()
with Reductions():
    loss.backward()
print(f"backward of 64 elements: {', '.join(seen)}")
