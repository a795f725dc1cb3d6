"""The versions of the specification. Each keeps its cases, its levels and its verdict."""

from __future__ import annotations

VERSIONS = ("0.1", "0.2")
FIRST, LATEST = VERSIONS[0], VERSIONS[-1]


def is_before(version: str, other: str) -> bool:
    return VERSIONS.index(version) < VERSIONS.index(other)


def has_profiles(version: str) -> bool:
    return version != FIRST


def counts_refusals(version: str) -> bool:
    """Whether a declared capability must be shown by some case for the verdict `conformant`."""
    return version != FIRST
