"""Show a library's words so that no terminal, page or CI system acts on them."""

from __future__ import annotations

import re
from collections.abc import Sequence

_RANKS = re.compile(r"^ranks? [\d, ]+:? ")
CODE = re.compile(r"`([\w .,=()+\[\]-]+)`", re.ASCII)
"""What a page may set as code. It has no character that is markup there."""
_UNUSUAL = re.compile(r"[^ -~\n\t]")
_COMMANDS = re.compile(r"(?<!\S)(?=::)|(?<=#)(?=#\w*+\[)")
"""GitHub's `::error::` wherever a line could be broken, and `##[error]` or `##vso[…]` anywhere."""


def abridged(names: Sequence[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + f" and {more} more" * (more > 0)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def first_cause(message: str) -> str:
    """A failure's first line, without the ranks."""
    return _RANKS.sub("", message.partition("\n")[0])


def visible(text: str) -> str:
    """With Python's escapes for what cannot be printed, but for line breaks and tabs."""
    return _UNUSUAL.sub(lambda c: c[0] if c[0].isprintable() else repr(c[0])[1:-1], text)


def inert(text: str) -> str:
    """For a terminal or a log. A backslash breaks each command to a CI system."""
    return _COMMANDS.sub(r"\\", visible(text))


def printable(text: str) -> str:
    """The same, on one line."""
    return inert(text.replace("\n", "\\n").replace("\t", "\\t"))
