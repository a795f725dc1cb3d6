"""An adapter's own settings, and the text by which `--fsdp-option` chooses them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import Enum
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

import msgspec

_KINDS = {int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class AdapterSettings:
    """Derive a frozen dataclass from this. Each field has a default, and is a `bool`, `int`,
    `float`, `str`, `Literal` or `Enum`, or one of those or None."""


Chosen = TypeVar("Chosen", bound=AdapterSettings)


def as_text(value: object) -> str:
    """As a user would type it."""
    value = value.value if isinstance(value, Enum) else value
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def texts_of(settings: object) -> dict[str, str]:
    """Nothing for an attribute that an adapter has under that name for a purpose of its own."""
    if not isinstance(settings, AdapterSettings):
        return {}
    return {each.name: as_text(getattr(settings, each.name)) for each in fields(settings)}


def choose(defaults: Chosen, given: Mapping[str, str]) -> Chosen:
    """Raises `ValueError`, with the choices."""
    hints = get_type_hints(type(defaults))
    kinds = {each.name: hints[each.name] for each in fields(defaults)}
    values = {}
    for key, text in given.items():
        if (name := key.replace("-", "_")) not in kinds:
            known = "; ".join(f"{each} ({_expected(kind)})" for each, kind in kinds.items())
            raise ValueError(f"it has no option {key!r}. Its options: {known or 'none'}")
        values[name] = _value(name, text, kinds[name])
    return replace(defaults, **values)


def _members(kind: Any) -> list[Any]:
    """The values of a type that has few, and the other types as they are."""
    if get_origin(kind) in (Union, UnionType):
        return [member for part in get_args(kind) for member in _members(part)]
    if get_origin(kind) is Literal:
        return list(get_args(kind))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return list(kind)
    return [True, False] if kind is bool else [None if kind is NoneType else kind]


def _expected(kind: Any) -> str:
    return " or ".join(_KINDS.get(each) or as_text(each) for each in _members(kind))


def _value(name: str, text: str, kind: Any) -> Any:
    for each in _members(kind):
        if each not in _KINDS and as_text(each).lower() == text.lower():
            return each
    try:
        return msgspec.convert(text, kind, strict=False)
    except (msgspec.ValidationError, TypeError):
        raise ValueError(f"{name} must be {_expected(kind)}, not {text!r}") from None
