"""Tolerances, derived from the error that the unsharded model makes in the dtypes under test."""

from __future__ import annotations

import statistics
from collections.abc import Mapping

import torch
from torch import Tensor

from fsdp_conformance.harness.signals import ErrorKind, HarnessError, of_kind

SINGLE = torch.finfo(torch.float32).eps
LOOSEST = 0.25
"""A tolerance beyond this share of the largest value could hide a real fault."""


def magnitude(tensor: Tensor) -> float:
    if not tensor.is_floating_point():
        tensor = tensor.double()
    return float(torch.linalg.vector_norm(tensor.detach(), torch.inf)) if tensor.numel() else 0.0


def tolerances(
    reference: Mapping[str, Tensor],
    baseline: Mapping[str, Tensor],
    scales: Mapping[str, float],
    eps: float,
    on_any_rank: float = 0.0,
) -> dict[str, float]:
    """The absolute error allowed in each tensor.

    `scales` has the size of what was computed for each tensor, and `eps` is the precision of the
    coarsest dtype involved. The baseline's error is a single sample, which in a small tensor can be
    near zero by luck. So it counts as at least the typical relative error of all the tensors, one
    rounding of what was computed, and one rounding of the value as it is stored. A margin on top
    allows for another order of summation.

    Where each rank has only its rows of the values, `on_any_rank` is the largest of them all. It
    changes no tolerance, only whether one is too loose: some rank's rows may be small by chance.
    """
    errors = {
        name: magnitude(baseline[name].detach().cpu().double() - value.detach())
        for name, value in reference.items()
        if value.is_floating_point()
    }
    relative = [error / scales[name] for name, error in errors.items() if scales[name]]
    typical = max(statistics.median_low(relative or [0.0]), eps / 2)
    margin = 16 if eps <= SINGLE else 4
    allowed = dict.fromkeys(reference, 0.0)
    for name, error in errors.items():
        if error or scales[name]:
            stored = 4 * SINGLE * magnitude(reference[name])
            allowed[name] = max(margin * error, margin * typical * scales[name], stored)
    largest = max((max(scales[name], magnitude(reference[name])) for name in errors), default=0.0)
    for name, tolerance in allowed.items():
        if not tolerance <= LOOSEST * max(largest, on_any_rank):
            problem = (
                f"the unsharded model's own error in {name} is {errors[name]:.2g}, against values "
                f"of up to {largest:.2g}: the case is too ill-conditioned to judge a library"
            )
            raise of_kind(ErrorKind.ILL_CONDITIONED, HarnessError(problem))
    return allowed
