"""How tensors are divided among ranks, and the two collectives that move them.

Each tensor is flattened, padded with zeros and cut into one equal row for each rank. Several
tensors travel together by putting their rows side by side.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn


def rows(whole: Tensor, ranks: int) -> Tensor:
    """Row r is rank r's shard."""
    padding = -whole.numel() % ranks
    return nn.functional.pad(whole.detach().flatten(), (0, padding)).view(ranks, -1)


def gather(shards: Sequence[Tensor], padded: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Fill each flat tensor of `padded` with all ranks' shards, which travel in its dtype."""
    mine = torch.cat([shard.detach() for shard in shards]).to(padded[0].dtype)
    table = mine.new_empty(group.size(), len(mine))
    dist.all_gather_into_tensor(table.view(-1), mine, group=group)
    for target, columns in zip(padded, table.split([len(s) for s in shards], 1), strict=True):
        target.view_as(columns).copy_(columns)


def unpad(padded: Tensor, shape: torch.Size) -> Tensor:
    return padded[: shape.numel()].view(shape)


def average(table: Tensor, dtype: torch.dtype, group: dist.ProcessGroup) -> Tensor:
    """This rank's row of the mean of all ranks' tables, as `dtype`. It may change `table`."""
    ranks: float = group.size()
    if table.dtype == torch.float16:
        # Its range is narrow: a sum can overflow, and what is divided first can vanish.
        early = 2 ** (int(ranks).bit_length() // 2)
        table, ranks = table.div_(early), ranks / early
    mine = table.new_empty(table.shape[1])
    dist.reduce_scatter_tensor(mine, table.view(-1), group=group)
    return mine.to(dtype).div_(ranks)
