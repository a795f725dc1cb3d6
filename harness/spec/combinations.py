"""Cover every pair of option values with far fewer cases than their product."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import combinations, product

import pytest


def pairwise(**factors: Mapping[str, object]) -> pytest.MarkDecorator:
    """Parametrize each named argument by the values of its mapping, whose keys are the ids.

    Every pair of values occurs in some case; with `--fsdp-full-product`, every combination does.
    A default run of the specification leaves out some more, which `default_run` lists.
    List each factor's default first.
    """
    return pytest.mark.fsdp_pairwise(**factors)


def parametrize(
    metafunc: pytest.Metafunc, factors: Mapping[str, Mapping[str, object]], *, full: bool
) -> None:
    levels = [list(values) for values in factors.values()]
    rows = list(product(*levels)) if full else cover(levels)
    cases = [
        pytest.param(
            *(values[key] for values, key in zip(factors.values(), row, strict=True)),
            id="-".join(row),
        )
        for row in rows
    ]
    metafunc.parametrize(list(factors), cases)


def cover(levels: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """Rows of the product that hold every pair, in the product's order and always the same.

    Each value also occurs alone among defaults. Otherwise a library that lacks one option would
    go untested on others that only ever occur beside it.
    """
    pairs = {row: set(combinations(enumerate(row), 2)) for row in product(*levels)}
    default = next(iter(pairs))
    chosen = {row for row in pairs if sum(a != b for a, b in zip(row, default, strict=True)) <= 1}
    missing = set().union(*pairs.values()).difference(*(pairs[row] for row in chosen))
    while missing:
        best = max(pairs, key=lambda row: len(pairs[row] & missing))
        chosen.add(best)
        missing -= pairs[best]
    return [row for row in pairs if row in chosen]
