"""A very small language model."""

from __future__ import annotations

import torch
from torch import Generator, Tensor, nn

WORDS, WIDTH, LENGTH = 11, 7, 5


class Block(nn.Module):
    """Causal attention with one head and a feed-forward layer, each with a residual."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.attend = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.feed = nn.Sequential(nn.Linear(WIDTH, 9), nn.Tanh(), nn.Linear(9, WIDTH))
        nn.init.uniform_(self.norm.weight, 0.75, 1.25)
        nn.init.uniform_(self.norm.bias, -0.2, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.attend(self.norm(x)).chunk(3, dim=-1)
        scores = query @ key.mT / WIDTH**0.5
        x = x + (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1) @ value
        y: Tensor = x + self.feed(x)
        return y


class Transformer(nn.Module):
    """Its head is tied to its embedding. Its inputs are integers, and so require no gradient."""

    UNITS = ("blocks.0", "blocks.1")

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.embedding.weight = self.head.weight

    def forward(self, words: Tensor) -> Tensor:
        x = self.embedding(words)
        for block in self.blocks:
            x = block(x)
        y: Tensor = self.head(x)
        return y

    def batch(self, generator: Generator) -> tuple[Tensor]:
        return (torch.randint(WORDS, (3, LENGTH), generator=generator),)
