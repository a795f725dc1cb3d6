"""Require or allow a library's errors and warnings, in the words that its adapter declares."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from fsdp_conformance.harness.adapter.capabilities import Situation
from fsdp_conformance.harness.signals import Signal
from fsdp_conformance.harness.spec.effects import Effect, with_effect
from fsdp_conformance.harness.testing.gates import Gates


@contextmanager
def _recorded_warnings() -> Iterator[list[Warning]]:
    """A list that holds all of the block's warnings once it has ended."""
    messages: list[Warning] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [each.message for each in caught if isinstance(each.message, Warning)]


class Refusals(Gates):
    def is_refusal(self, situation: Situation, raised: BaseException) -> bool:
        """Whether `raised` is how the adapter says that its library words `situation`."""
        wording = self.adapter.wording.get(situation)
        return wording is not None and not isinstance(raised, Signal) and wording.matches(raised)

    @contextmanager
    def refuses(self, situation: Situation) -> Iterator[None]:
        """Require the block to raise the library's refusal of `situation`."""
        __tracebackhide__ = True
        try:
            yield
        except Signal:
            raise
        except Exception as raised:
            if not self.is_refusal(situation, raised):
                other = AssertionError(self._unmet(situation, repr(raised)))
                raise with_effect(Effect.INTERFACE, other) from raised
        else:
            raise AssertionError(self._unmet(situation, "no error"))

    @contextmanager
    def may_refuse(self, situation: Situation) -> Iterator[None]:
        """Let the library's refusal of `situation` end the block. Any other error goes on."""
        __tracebackhide__ = True
        try:
            yield
        except Exception as raised:
            if self.is_refusal(situation, raised):
                return
            if not isinstance(raised, AssertionError | Signal):
                raised.add_note(
                    f"If that is the library's refusal, add Situation.{situation.name} to the "
                    "adapter's `wording`."
                )
            raise

    @contextmanager
    def warns(self, situation: Situation) -> Iterator[None]:
        """Require the block to give the library's warning about `situation`."""
        __tracebackhide__ = True
        with _recorded_warnings() as caught:
            yield
        if not any(self.is_refusal(situation, each) for each in caught):
            raise AssertionError(self._unmet(situation, repr(caught or "no warning")))

    @contextmanager
    def never_warns(self, *situations: Situation) -> Iterator[None]:
        """Require the block to give none of the library's warnings about `situations`."""
        __tracebackhide__ = True
        with _recorded_warnings() as caught:
            yield
        for warning in caught:
            if any(self.is_refusal(situation, warning) for situation in situations):
                raise AssertionError(f"the library warned without cause: {warning}")

    def _unmet(self, situation: Situation, got: str) -> str:
        wording = self.adapter.wording.get(situation)
        says = f"expected {wording}" if wording else "the adapter's `wording` has no entry for it"
        return f"Situation.{situation.name} ({situation.meaning}): {says}; got {got}"
