"""Typed values as JSON.

msgspec does the types, and `json` the text: paths and error messages may hold lone surrogates,
which msgspec's own JSON refuses.
"""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

T = TypeVar("T")


def encode(value: object, indent: int | None = None) -> str:
    return json.dumps(msgspec.to_builtins(value), indent=indent)


def decode(text: str | bytes, kind: type[T]) -> T:
    return msgspec.convert(json.loads(text), kind)
