"""torch's other optimizers, with rates and `eps` as large as those of the usual four."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from fsdp_conformance.harness import OptimizerFactory

_ADAPTIVE: dict[str, Any] = {"lr": 0.03, "eps": 1e-2}

ELEMENTWISE: dict[str, OptimizerFactory] = {
    "nesterov": partial(optim.SGD, lr=0.125, momentum=0.9, nesterov=True, weight_decay=0.1),
    "maximize": partial(optim.SGD, lr=0.03, momentum=0.9, dampening=0.5, maximize=True),
    "amsgrad": partial(optim.Adam, amsgrad=True, weight_decay=0.1, **_ADAPTIVE),
    "adadelta": partial(optim.Adadelta, eps=1e-2),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1, lr_decay=0.1, **_ADAPTIVE),
    "adamax": partial(optim.Adamax, **_ADAPTIVE),
    "asgd": partial(optim.ASGD, lr=0.25, t0=1),
    "nadam": partial(optim.NAdam, **_ADAPTIVE),
    "radam": partial(optim.RAdam, lr=0.25, eps=1e-2),
    "rmsprop": partial(optim.RMSprop, centered=True, momentum=0.5, lr=0.003, eps=1e-2),
    "rprop": optim.Rprop,
}


def _tensor_rate(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.AdamW(parameters, lr=torch.tensor(2**-5), eps=1e-2, foreach=False)


IMPLEMENTATIONS: dict[str, OptimizerFactory] = {
    "for_loop": partial(optim.AdamW, foreach=False, **_ADAPTIVE),
    "foreach": partial(optim.AdamW, foreach=True, **_ADAPTIVE),
    "fused": partial(optim.AdamW, fused=True, **_ADAPTIVE),
    "fused_sgd": partial(optim.SGD, fused=True, lr=0.125, momentum=0.9),
    "tensor_rate": _tensor_rate,
}


class _ExactMuon(optim.Optimizer):
    """Muon for the reference. torch's orthogonalises in bf16, whatever the weights' dtype."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights, optim.Muon(weights, **_MUON).defaults)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        linear, cubic, quintic = group["ns_coefficients"]
        for weight in group["params"]:
            update = weight.grad / weight.grad.norm()
            left, values, right = torch.linalg.svd(update, full_matrices=False)
            for _ in range(group["ns_steps"]):
                values = linear * values + cubic * values**3 + quintic * values**5
            rate = group["lr"] * max(1, weight.shape[0] / weight.shape[1]) ** 0.5
            weight -= rate * (left * values) @ right


_MUON: dict[str, Any] = {"lr": 0.03, "momentum": 0, "weight_decay": 0, "ns_steps": 2}


def muon(parameters: Iterable[Any]) -> optim.Optimizer:
    weights = list(parameters)
    is_reference = weights[0].dtype == torch.float64
    return _ExactMuon(weights) if is_reference else optim.Muon(weights, **_MUON)


def adafactor(parameters: Iterable[Any]) -> optim.Optimizer:
    return optim.Adafactor(parameters, lr=0.1, eps=(1e-7, 1e-3))


class Kept:
    """An optimizer factory that keeps all that it builds."""

    def __init__(self, factory: OptimizerFactory) -> None:
        self._factory = factory
        self.built: list[optim.Optimizer] = []

    def __call__(self, parameters: Iterable[Any]) -> optim.Optimizer:
        self.built.append(self._factory(parameters))
        return self.built[-1]
