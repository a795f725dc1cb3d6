"""The decoder, frozen, with trainable updates of low rank."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fsdp_conformance.models.decoder import Decoder

RANK = 3


class Update(nn.Module):
    """It computes in its own dtype, whatever that of its input."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(RANK, inputs))
        self.up = nn.Parameter(torch.empty(outputs, RANK))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.down, -0.4, 0.4)
        nn.init.uniform_(self.up, -0.4, 0.4)

    def forward(self, x: Tensor) -> Tensor:
        return (x.to(self.down.dtype) @ self.down.T @ self.up.T).to(x.dtype)


class Adapted(nn.Module):
    def __init__(self, base: Any) -> None:
        super().__init__()
        self.base = base
        self.update = Update(base.in_features, base.out_features)
        self.enabled = True

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.base(x)
        return y + self.update(x) if self.enabled else y


class Lora(Decoder):
    ADAPTED = tuple(f"{block}.{name}" for block in Decoder.UNITS for name in ("query", "value"))
    UPDATES = tuple(f"{path}.update" for path in ADAPTED)

    def __init__(self, frozen: torch.dtype = torch.float32, reentrant: bool | None = None) -> None:
        """`frozen` is the dtype of the decoder's own weights. The updates are in fp32."""
        super().__init__(reentrant=reentrant)
        for weight in self.parameters():
            weight.requires_grad_(False).data = weight.data.to(frozen)
        for path in self.ADAPTED:
            self.set_submodule(path, Adapted(self.get_submodule(path)))
