"""The reference for SyncBatchNorm: batch normalisation over all ranks' batches, joined."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Total = Callable[[Tensor], Tensor]
"""Sums a tensor over the ranks."""


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, total: Total) -> Tensor:
        ctx.total = total
        return total(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.total(grad), None


_sum_over_ranks: Callable[[Tensor, Total], Tensor] = _SumOverRanks.apply


def join_batch_norms(model: nn.Module, total: Total) -> None:
    """Make each SyncBatchNorm in `model` compute from the definition, on any device."""
    for module in model.modules():
        if isinstance(module, nn.SyncBatchNorm):
            module.forward = partial(_normalise, module, total)  # type: ignore[method-assign]


def _normalise(norm: Any, total: Total, batch: Tensor) -> Tensor:
    x = batch.to(norm.running_mean.dtype).movedim(1, -1)
    mean, variance = norm.running_mean, norm.running_var
    if norm.training:
        rows = x.reshape(-1, x.shape[-1])
        sums = _sum_over_ranks(torch.cat([rows.sum(0), rows.new_full([1], len(rows))]), total)
        count = float(sums[-1].detach())
        mean = sums[:-1] / count
        variance = _sum_over_ranks((rows - mean).square().sum(0), total) / count
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
            norm.num_batches_tracked += 1
    y: Tensor = (x - mean) * torch.rsqrt(variance + norm.eps) * norm.weight + norm.bias
    return y.movedim(-1, 1).to(batch.dtype)
