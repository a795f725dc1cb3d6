"""The versions of the specification. Each keeps its cases, its levels and its verdict."""

from __future__ import annotations

from packaging.version import InvalidVersion, Version

VERSIONS = ("0.1", "0.2")
FIRST, LATEST = VERSIONS[0], VERSIONS[-1]
REVISIONS = (*VERSIONS, "0.2.1", "0.2.2", "0.2.3", "0.2.4")
"""A revision adds clauses to a version. It has the number of the release that brought them."""


def version_of(revision: str) -> str:
    return ".".join(revision.split(".")[:2])


def is_in_release(revision: str, release: str) -> bool:
    """Whether a release of the suite had a revision. One without a number is taken for this one."""
    try:
        return revision in VERSIONS or Version(revision).release <= Version(release).release
    except InvalidVersion:
        return True


def is_before(version: str, other: str) -> bool:
    return VERSIONS.index(version) < VERSIONS.index(other)


def has_profiles(version: str) -> bool:
    return version != FIRST


def counts_refusals(version: str) -> bool:
    """Whether a declared capability must be shown by some case for the verdict `conformant`."""
    return version != FIRST
