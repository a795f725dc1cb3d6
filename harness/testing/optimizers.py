"""The optimizer factories that clauses train with.

Rates are large, so that a step moves weights far beyond rounding. Adam's `eps` is large too: at
the default, a gradient near zero turns a rounding error into a step of the full learning rate.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import optim


def sgd(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.SGD(parameters, lr=0.25)


def momentum(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.SGD(parameters, lr=0.125, momentum=0.9)


def adam(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.Adam(parameters, lr=0.03, eps=1e-2)


def adamw(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.AdamW(parameters, lr=0.03, eps=1e-2, weight_decay=0.1)
