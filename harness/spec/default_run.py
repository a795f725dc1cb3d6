"""The cases that a default run leaves to `--fsdp-full-product`, since they were seen to add
nothing."""

from __future__ import annotations

import functools
import tomllib
from importlib import resources

from fsdp_conformance.harness.spec.clauses import SUITES
from fsdp_conformance.harness.spec.versions import FIRST, is_in_release

LISTS = "full_product_only.toml"
"""In the suite's folder. It has a list of case ids for each release that changed them."""


@functools.cache
def full_product_only(release: str = "") -> frozenset[str]:
    """Those of a release of the suite, by default of this one."""
    lists = tomllib.loads(resources.files(SUITES).joinpath(LISTS).read_text())
    held = [cases for since, cases in lists.items() if is_in_release(since, release)]
    return frozenset(held[-1] if held else ())


def left_to_full_product(spec: str, full_product: bool, release: str = "") -> frozenset[str]:
    """Those that such a run need not have. The first specification keeps all of its cases."""
    return frozenset() if full_product or spec == FIRST else full_product_only(release)
