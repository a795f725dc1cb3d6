"""Models whose work can be divided among ranks: by features, experts, stages or positions."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Generator, Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional


def _norm(width: int) -> nn.LayerNorm:
    norm = nn.LayerNorm(width, eps=0.01)
    nn.init.uniform_(norm.weight, 0.75, 1.25)
    nn.init.uniform_(norm.bias, -0.25, 0.25)
    return norm


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.norm = _norm(width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.down(self.up(self.norm(x)).tanh())
        return y


class Language(nn.Module):
    """An embedding, feed-forward blocks and a head. With `odd`, no size divides by two."""

    UNITS = ("blocks.0", "blocks.1")

    def __init__(
        self, odd: bool = False, tied: bool = False, hidden: tuple[int, int] | None = None
    ) -> None:
        super().__init__()
        words, width, self.length = 12 + odd, 8 - odd, 4 + odd
        self.embedding = nn.Embedding(words, width)
        widths = hidden or (16 - odd, 12 - odd)
        self.blocks = nn.Sequential(*(FeedForward(width, each) for each in widths))
        self.norm = _norm(width)
        self.head = nn.Linear(width, words, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, words: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.blocks(self.embedding(words))))
        return logits

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(self.head.out_features, (3, self.length), generator=generator),)


EXPERTS = 4


class _Exchange(torch.autograd.Function):
    """An all-to-all of rows, which returns their gradients the way they came."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], taken: list[int], group: Any) -> Tensor:
        ctx.way_back = taken, sent, group
        result = rows.new_empty(sum(taken), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), taken, sent, group=group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(grad, *ctx.way_back), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


class Experts(nn.Module):
    """It computes with those of the experts that it is left with."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, width, hidden) / width**0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, hidden, width) / hidden**0.5)

    def forward(self, tokens: Tensor, choices: Tensor, own: int = EXPERTS) -> Tensor:
        up, down = (w.to_local() if isinstance(w, DTensor) else w for w in (self.up, self.down))
        if len(up) != own:
            raise AssertionError(f"this rank computes with {len(up)} experts, and was dealt {own}")
        chosen = choices % len(up) == torch.arange(len(up), device=choices.device)[:, None]
        results: Tensor = (tokens @ up).tanh() @ down * chosen[..., None]
        return results.sum(0)


class Routed(nn.Module):
    """Each token goes to the rank of `group` that has its expert, and comes back."""

    def __init__(self, width: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.gate = nn.Linear(width, width)
        self.experts = Experts(width, 6)
        self.group = group

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        y: Tensor = x + self.gate(x).sigmoid() * self._consult(x, choices)
        return y

    def _consult(self, x: Tensor, choices: Tensor) -> Any:
        if (group := self.group) is None:
            return self.experts(x, choices)
        order, each, own = choices.argsort(), [1] * group.size(), EXPERTS // group.size()
        counts = (choices // own).bincount(minlength=group.size())
        sent, taken = counts.tolist(), _exchange(counts, each, each, group).tolist()
        guests = [_exchange(rows[order], sent, taken, group) for rows in (x, choices)]
        return _exchange(self.experts(*guests, own), taken, sent, group)[order.argsort()]


class Mixture(nn.Module):
    """The batch says which of the first `used` experts each token goes to in each block, since a
    rounding could change a router's choice."""

    EXPERTS = ("blocks.0.experts", "blocks.1.experts")
    UNITS = ("blocks.0", "blocks.1", *EXPERTS)

    def __init__(self, group: dist.ProcessGroup | None = None, used: int = 4) -> None:
        super().__init__()
        self.used = used
        self.stem = nn.Linear(5, 8)
        self.blocks = nn.ModuleList(Routed(8, group) for _ in self.EXPERTS)

    def forward(self, x: Tensor, choices: Tensor) -> Tensor:
        y: Tensor = self.stem(x)
        for block, chosen in zip(self.blocks, choices, strict=True):
            y = block(y, chosen)
        return y

    def batch(self, generator: Generator) -> tuple[Tensor, Tensor]:
        choices = torch.randint(self.used, (len(self.blocks), 7), generator=generator)
        return torch.randn(7, 5, generator=generator), choices


class Stages(nn.Sequential):
    """Stages of two layers each, of which the second can be a unit of its own."""

    def __init__(self, count: int, rows: int) -> None:
        layers = (
            (nn.Linear(wide, 9), nn.Tanh(), nn.Linear(9, wider))
            for wide, wider in pairwise(range(5, 6 + count))
        )
        super().__init__(*(nn.Sequential(*each) for each in layers))
        self.sizes = (rows, 5), (rows, 5 + count)

    @staticmethod
    def units(count: int) -> list[str]:
        return [f"{index}.2" for index in range(count)]

    def batch(self, generator: Generator) -> tuple[Tensor, ...]:
        """Inputs and targets."""
        return tuple(torch.randn(size, generator=generator) for size in self.sizes)


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 3 * 2 * 8, bias=False)
        self.mix = nn.Linear(2 * 8, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        heard = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        y: Tensor = x + self.mix(heard.transpose(1, 2).flatten(2))
        return y


class LongContext(nn.Module):
    """Causal attention, in sizes that fused kernels take whole and in eighths."""

    UNITS = ("blocks.0", "blocks.1")
    LENGTH = 256

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(13, 7)
        self.blocks = nn.Sequential(*(Attention(7) for _ in self.UNITS))

    def forward(self, words: Tensor, positions: Tensor) -> Tensor:
        x = self.embedding(words)
        y: Tensor = self.blocks(x * (positions[..., None] / 7).cos().to(x.dtype))
        return y

    def batch(self, generator: Generator) -> tuple[Tensor, Tensor]:
        words = torch.randint(13, (1, self.LENGTH), generator=generator)
        return words, torch.arange(self.LENGTH)[None]
