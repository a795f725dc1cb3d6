"""In backward, prefetched units are queued ahead of the one that is needed, which waits for them.

Shows on 2 ranks: backward needs the layers [2, 1, 0], and gathers [0, 1, 2]
"""

import torch.distributed as dist
from _setup import finish, ones, shard
from torch import nn

plain = nn.Sequential(*(nn.Linear(2 * i + 2, 2 * i + 4, bias=False) for i in range(3)))
layers = {layer.weight.numel(): index for index, layer in enumerate(plain)}
loss = shard(plain, [nn.Linear])(ones(2)).sum()
order, gather = [], dist.all_gather_into_tensor


def recording(output_tensor, **more):
    order.append(layers[output_tensor.numel()])
    return gather(output_tensor, **more)


dist.all_gather_into_tensor = recording
loss.backward()
print(f"backward needs the layers [2, 1, 0], and gathers {order}")
finish()
