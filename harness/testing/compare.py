"""Comparisons whose failures name the tensor, the element and the pattern."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fsdp_conformance.harness.probes.tensors import has_storage
from fsdp_conformance.harness.signals import ErrorKind, HarnessError, kind_of, of_kind


def assert_close(actual: object, expected: Tensor, what: str, tolerance: float = 0.0) -> None:
    """Require the same shape, and every element within `tolerance`: by default, equal.

    Values are compared whatever their dtype or device. NaN equals nothing.
    """
    __tracebackhide__ = True
    if problem := difference(actual, expected, tolerance):
        raise of_kind(ErrorKind.MISMATCH, AssertionError(f"{what}: {problem}"))


def assert_same_tensors(
    actual: Mapping[str, object],
    expected: Mapping[str, Tensor],
    what: str,
    tolerances: Mapping[str, float] | None = None,
) -> None:
    """Require the same names, and `assert_close` for each."""
    __tracebackhide__ = True
    problems = [f"{name} is missing" for name in expected if name not in actual]
    problems += [f"{name} should not be there" for name in actual if name not in expected]
    for name, value in expected.items():
        tolerance = tolerances[name] if tolerances else 0.0
        if name in actual and (problem := difference(actual[name], value, tolerance)):
            problems.append(f"{name}: {problem}")
    if problems:
        more = [f"and {len(problems) - 4} more"] if len(problems) > 4 else []
        listed = "\n  ".join(problems[:4] + more)
        raise of_kind(ErrorKind.MISMATCH, AssertionError(f"{what}: {listed}"))


def is_mismatch(error: BaseException) -> bool:
    """Whether it comes from one of the comparisons above."""
    return kind_of(error) == ErrorKind.MISMATCH


def precondition(holds: bool, what: str) -> None:
    """Stop a case whose own set-up would make its check empty. The status is `error`."""
    __tracebackhide__ = True
    if not holds:
        raise HarnessError(f"the case would prove nothing unless {what}")


def difference(actual: object, expected: Tensor, tolerance: float = 0.0) -> str | None:
    """How `actual` departs from `expected`, or None if it does not."""
    if not isinstance(actual, Tensor):
        return f"expected a tensor, got {type(actual).__name__}"
    if actual.shape != expected.shape:
        return f"expected shape {tuple(expected.shape)}, got {tuple(actual.shape)}"
    if not has_storage(actual):
        return "its storage is freed"
    got, want = (each.detach().cpu() for each in (actual, expected))
    if not tolerance and got.dtype == want.dtype and torch.equal(got, want):
        return None  # Large tensors are compared exactly, and would be dear in float64.
    got, want = (each.double().reshape(-1) for each in (got, want))
    if not len(want) or float(torch.dist(got, want, torch.inf)) <= tolerance:
        return None
    error = (got - want).abs()
    wrong = ~((error <= tolerance) | (got == want))
    if not wrong.any():
        return None
    worst = int(error.nan_to_num(torch.inf).masked_fill(~wrong, -1).argmax())
    index = [int(i) for i in torch.unravel_index(torch.tensor(worst), expected.shape or (1,))]
    allowed = f"tolerance {tolerance:.2g}" if tolerance else "must be equal"
    return (
        f"{int(wrong.sum())} of {len(want)} elements differ{_pattern(got, want, wrong, tolerance)}"
        f"; at {index} expected {want[worst]:.8g}, got {got[worst]:.8g} ({allowed})"
    )


def _pattern(got: Tensor, want: Tensor, wrong: Tensor, tolerance: float) -> str:
    if not got[wrong].isfinite().all():
        return ", some not finite"
    if not got.any():
        return ", all are zero"
    if want.any():
        ratio = float(got @ want / (want @ want))
        slack = max(tolerance, 1e-6 * float(want.abs().max())) * max(1.0, abs(ratio))
        # The plainest that fits. Some ratio fits any single value, so there only a round one tells.
        factors = [round(ratio), round(ratio, 2), ratio][: 3 if want.count_nonzero() > 1 else 1]
        for factor in factors:
            if abs(factor - 1) > 1e-3 and float((got - factor * want).abs().max()) <= slack:
                return f", exactly {factor:.4g}× the reference"
    places = wrong.nonzero().flatten()
    first, last = int(places[0]), int(places[-1])
    if first == last and len(want) > 1:
        return ", only the last" if last == len(want) - 1 else ""
    if last - first + 1 == len(places) < len(want):
        return f", only the run from {first} to {last} of the flattened tensor"
    return ""
