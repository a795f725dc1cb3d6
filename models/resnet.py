"""Residual networks of bottleneck blocks: ResNet-50, and a narrow one to compare values on."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor, nn

Norm = Callable[[int], nn.Module]
Activation = Callable[[Tensor], Tensor]
EXPANSION = 4


class ConvNorm(nn.Module):
    """A convolution without bias, and a batch norm whose scale starts near `scale`."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int, norm: Norm, scale: float = 1.0
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
        self.norm = norm(outputs)
        nn.init.uniform_(self.norm.get_parameter("weight"), 0.75 * scale, 1.25 * scale)
        nn.init.uniform_(self.norm.get_parameter("bias"), -0.1, 0.1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(self.conv(x))
        return y


class Bottleneck(nn.Module):
    """Narrows to `width` channels, convolves, widens, and adds the shortcut."""

    def __init__(
        self, inputs: int, width: int, stride: int, norm: Norm, activation: Activation
    ) -> None:
        super().__init__()
        outputs = width * EXPANSION
        self.activation = activation
        self.narrow = ConvNorm(inputs, width, 1, 1, norm)
        self.spatial = ConvNorm(width, width, 3, stride, norm)
        # A weak branch keeps a deep network's gradients within the range of float16.
        self.widen = ConvNorm(width, outputs, 1, 1, norm, scale=0.25)
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = ConvNorm(inputs, outputs, 1, stride, norm) if reshapes else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.narrow(x))
        y = self.activation(self.spatial(y))
        return self.activation(self.widen(y) + self.shortcut(x))


class ResNet(nn.Module):
    """A stem, stages of bottleneck blocks, and a linear classifier."""

    def __init__(
        self,
        *,
        stages: Sequence[tuple[int, int]],
        classes: int,
        images: tuple[int, int],
        norm: Norm,
        activation: Activation,
        pool: nn.Module,
    ) -> None:
        """`stages` has each stage's width and depth; `images` a batch's length and side."""
        super().__init__()
        self.images = images
        self.activation = activation
        channels = stages[0][0]
        self.stem = ConvNorm(3, channels, 7, 2, norm)
        self.pool = pool
        self.stages = nn.Sequential()
        for stage, (width, depth) in enumerate(stages):
            blocks = nn.Sequential()
            for index in range(depth):
                stride = 2 if stage and not index else 1
                blocks.append(Bottleneck(channels, width, stride, norm, activation))
                channels = width * EXPANSION
            self.stages.append(blocks)
        self.classifier = nn.Linear(channels, classes)

    def forward(self, x: Tensor) -> Tensor:
        features = self.stages(self.pool(self.activation(self.stem(x))))
        logits: Tensor = self.classifier(features.mean((2, 3)))
        return logits

    def batch(self, generator: Generator) -> tuple[Tensor]:
        count, side = self.images
        # Each image has a colour of its own, so that statistics differ between batches and ranks.
        colours = torch.randn(count, 3, 1, 1, generator=generator)
        return (torch.randn(count, 3, side, side, generator=generator) + colours,)


def resnet50(norm: Norm = nn.BatchNorm2d, side: int = 64) -> ResNet:
    """53 batch norms and 25,557,032 parameters. A batch is one image."""
    return ResNet(
        stages=[(64, 3), (128, 4), (256, 6), (512, 3)],
        classes=1000,
        images=(1, side),
        norm=norm,
        activation=torch.relu,
        pool=nn.MaxPool2d(3, 2, padding=1),
    )


def narrow_resnet(norm: Norm = nn.BatchNorm2d) -> ResNet:
    """Two blocks, smooth throughout, with enough values per channel for stable statistics."""
    return ResNet(
        stages=[(5, 1), (7, 1)],
        classes=7,
        images=(5, 21),
        norm=norm,
        activation=nn.functional.silu,
        pool=nn.AvgPool2d(3, 2, padding=1),
    )
