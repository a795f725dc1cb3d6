"""Adapters for correct variants of the example. Each changes the library when it is loaded.

pytest --fsdp-impl=tests/variants/variants.py:Interleaved
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import Variable

from tinyfsdp import layout
from tinyfsdp.adapter import TinyAdapter
from tinyfsdp.unit import Unit


class Reordered(TinyAdapter):
    """There is no reduce-scatter: ranks exchange halved rows, and add them from the last one on."""

    def __init__(self):
        super().__init__()

        def average(table, dtype, group):
            theirs = torch.empty_like(table)
            dist.all_to_all_single(theirs, table / 2, group=group)
            return sum(reversed(theirs.unbind())).to(dtype).div_(group.size() / 2)

        layout.average = average


class SmallBuckets(TinyAdapter):
    """Each parameter is gathered by itself, and a unit's gradients travel in three parts."""

    def __init__(self):
        super().__init__()
        plain_gather, plain_average = layout.gather, layout.average

        def gather(shards, padded, group):
            for shard, target in zip(shards, padded, strict=True):
                plain_gather([shard], [target], group)

        def average(table, dtype, group):
            parts = table.chunk(3, dim=1)
            return torch.cat([plain_average(part.contiguous(), dtype, group) for part in parts])

        layout.gather, layout.average = gather, average


class LateBuckets(TinyAdapter):
    """A unit's gradients wait for those of the next unit, or for the end of the backward."""

    def __init__(self):
        super().__init__()
        plain_reduce, waiting = Unit.reduce, []

        def flush():
            while waiting:
                plain_reduce(*waiting.pop())

        def reduce(unit, shards, grads):
            streams = unit.shared.streams

            def finish():
                flush()
                streams.compute.wait_stream(streams.reduce)

            waiting.append((unit, shards, [g if g is None else g.clone() for g in grads]))
            if len(waiting) == 2:
                flush()
            else:
                Variable._execution_engine.queue_callback(finish)

        Unit.reduce = reduce


class Aligned(TinyAdapter):
    """Every shard is padded to a multiple of eight elements."""

    def __init__(self):
        super().__init__()
        plain_rows = layout.rows

        def rows(whole, ranks):
            padding = -whole.numel() % (8 * ranks)
            return plain_rows(nn.functional.pad(whole.detach().flatten(), (0, padding)), ranks)

        layout.rows = rows


class Interleaved(TinyAdapter):
    """Elements are dealt out in turn, from the last rank to the first."""

    def __init__(self):
        super().__init__()
        plain_rows, plain_gather = layout.rows, layout.gather

        def rows(whole, ranks):
            return plain_rows(whole, ranks).view(-1, ranks).t().flip(0).contiguous()

        def gather(shards, padded, group):
            plain_gather(shards, padded, group)
            for target in padded:
                target.copy_(target.view(group.size(), -1).flip(0).t().flatten())

        layout.rows, layout.gather = rows, gather


class Combined(Interleaved, Aligned, LateBuckets, SmallBuckets, Reordered):
    """All of these at once."""
