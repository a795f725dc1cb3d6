"""A small decoder in the manner of Llama: RMS norms, rotary positions, grouped queries, a gated
feed-forward layer and a cache of keys and values."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

WORDS, WIDTH, HEADS, HEAD, LENGTH = 13, 7, 2, 4, 5


class Cache:
    """The caller makes one, and each block adds its keys and values to it."""

    def __init__(self) -> None:
        self.blocks: dict[int, Tensor] = {}

    @property
    def length(self) -> int:
        return self.blocks[0].shape[-2] if self.blocks else 0

    def extend(self, block: int, pair: Tensor) -> Tensor:
        known = [self.blocks[block]] if block in self.blocks else []
        self.blocks[block] = torch.cat([*known, pair], dim=-2)
        return self.blocks[block]


class Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(WIDTH))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, 0.75, 1.25)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * functional.rms_norm(wide, [WIDTH], eps=0.01).to(x.dtype)


class Rotary(nn.Module):
    """Its frequencies are in no checkpoint."""

    frequencies: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.empty(HEAD // 2), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.frequencies.copy_(0.25 ** torch.arange(HEAD // 2, device="cpu"))

    def forward(self, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        places = torch.arange(start, start + x.shape[1], device=x.device)
        angles = (places[:, None] * self.frequencies).repeat(1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


class Block(nn.Module):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.norm = Norm()
        self.query: nn.Module = nn.Linear(WIDTH, HEADS * HEAD, bias=False)
        self.key: nn.Module = nn.Linear(WIDTH, HEAD, bias=False)
        self.value: nn.Module = nn.Linear(WIDTH, HEAD, bias=False)
        self.mix = nn.Linear(HEADS * HEAD, WIDTH, bias=False)
        self.feed_norm = Norm()
        self.up = nn.Linear(WIDTH, 2 * 9, bias=False)
        self.down = nn.Linear(9, WIDTH, bias=False)

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor], cache: Cache | None = None) -> Tensor:
        normed = self.norm(x)
        query = _rotated(self.query(normed).unflatten(-1, (HEADS, HEAD)).transpose(1, 2), *turn)
        pair = torch.stack([_rotated(self.key(normed), *turn), self.value(normed)])
        key, value = (cache.extend(self.number, pair) if cache else pair).unsqueeze(2)
        new, known = x.shape[1], key.shape[-2]
        seen = torch.ones(new, known, dtype=torch.bool, device=x.device).tril(known - new)
        heard = functional.scaled_dot_product_attention(query, key, value, seen, enable_gqa=True)
        x = x + self.mix(heard.transpose(1, 2).flatten(2))
        gate, signal = self.up(self.feed_norm(x)).chunk(2, dim=-1)
        y: Tensor = x + self.down(functional.silu(gate) * signal)
        return y


class Decoder(nn.Module):
    """Unless `reentrant` is None, it checkpoints each block in training."""

    UNITS = ("blocks.0", "blocks.1")

    def __init__(self, tied: bool = False, reentrant: bool | None = None) -> None:
        super().__init__()
        self.reentrant = reentrant
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.rotary = Rotary()
        self.blocks = nn.ModuleList(map(Block, range(len(self.UNITS))))
        self.norm = Norm()
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        if tied:
            self.embedding.weight = self.head.weight

    def forward(self, words: Tensor, cache: Cache | None = None) -> Tensor:
        x = self.embedding(words)
        turn = self.rotary(x, cache.length if cache else 0)
        recomputes = self.reentrant is not None and self.training and torch.is_grad_enabled()
        if recomputes and self.reentrant and not x.requires_grad:
            x.requires_grad_()  # After a frozen embedding, the checkpoints would have no backward.
        for block in self.blocks:
            if recomputes:
                x = checkpoint(block, x, turn, use_reentrant=self.reentrant)
            else:
                x = block(x, turn, cache=cache)
        logits: Tensor = self.head(self.norm(x))
        return logits

    def generate(self, words: Tensor) -> Tensor:
        return decode(self, words)

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(WORDS, (3, LENGTH), generator=generator),)


@torch.no_grad()
def decode(model: Callable[..., Tensor], words: Tensor) -> Tensor:
    """The logits for a prompt of two words, and then for one word at a time. The words are given,
    since a rounding could change which is the likeliest."""
    cache = Cache()
    pieces = words.split([2] + [1] * (words.shape[1] - 2), dim=1)
    return torch.cat([model(piece, cache=cache) for piece in pieces], dim=1)
