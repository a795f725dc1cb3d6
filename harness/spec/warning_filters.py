"""The specification's own rule for warnings: none is an error, whatever the user's filters say."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.config import parse_warning_filter


@contextmanager
def without_errors() -> Iterator[None]:
    """Show the warnings that a filter would raise.

    Unlike `catch_warnings`, it keeps the filters that an import adds meanwhile.
    """
    filters: Any = warnings.filters
    swapped = []
    for index, strict in enumerate(filters):
        if strict[0] == "error":
            filters[index] = ("default", *strict[1:])
            swapped.append((filters[index], strict))
    try:
        yield
    finally:
        for lenient, strict in swapped:
            filters[:] = [strict if each is lenient else each for each in filters]


@contextmanager
def filters_for(item: pytest.Item) -> Iterator[None]:
    """Within pytest's own: a clause keeps only the errors that marks on its function ask for."""
    if not item.get_closest_marker("fsdp_clause"):
        yield
        return
    with without_errors():
        for mark in getattr(getattr(item, "function", None), "pytestmark", ()):
            for text in mark.args if mark.name == "filterwarnings" else ():
                warnings.filterwarnings(*parse_warning_filter(text, escape=False))
        yield
