"""How a case went wrong, as a user of the library would meet it."""

from __future__ import annotations

from collections.abc import Iterable
from enum import StrEnum
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)


class Effect(StrEnum):
    """The worst comes first."""

    WRONG_RESULT = "wrong-result"
    """Numbers are wrong, and nothing says so."""
    LOST_STATE = "lost-state"
    """What was loaded or written back is not what the model goes on with, and nothing says so."""
    HANG = "hang"
    """Ranks wait for ever, or issue different collectives."""
    CRASH = "crash"
    """A process dies, or touches freed storage."""
    EXCEPTION = "exception"
    """The library raises."""
    WASTE = "waste"
    """It holds or sends more than it may."""
    INTERFACE = "interface"
    """A name, a place, a refusal or a warning is not as specified."""

    @property
    def is_silent(self) -> bool:
        """Whether users would not notice."""
        return self in (Effect.WRONG_RESULT, Effect.LOST_STATE)


def severity(effect: Effect) -> int:
    """A sort key that puts the worst first."""
    return list(Effect).index(effect)


def worst(effects: Iterable[Effect]) -> Effect:
    return min(effects, key=severity)


def with_effect(effect: Effect, error: Error) -> Error:
    """Mark the error of a check that knows better than its clause what it has seen."""
    vars(error)["fsdp_effect"] = effect
    return error


def marked_effect(error: BaseException) -> Effect | None:
    return vars(error).get("fsdp_effect")
