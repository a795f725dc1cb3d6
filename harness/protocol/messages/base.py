"""What all peers share."""

from __future__ import annotations

from msgspec import Struct


class Tagged(Struct, frozen=True, tag=True):
    """Travels under the name of its class."""


class Ready(Tagged, frozen=True):
    caveat: str = ""
    """From a rank: why it cannot be used again. From the fork server: why it is not warm."""
