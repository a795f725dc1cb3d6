"""Where a scenario stands after some of its steps, and which step makes sense next."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fsdp_conformance.suites.scenarios.language import (
    Accumulate,
    Action,
    Backward,
    Clip,
    Discard,
    Evaluate,
    Forward,
    Freeze,
    Halve,
    Load,
    Move,
    Save,
    Step,
    Summon,
)


@dataclass(frozen=True)
class Course:
    waiting: tuple[str, ...] = ()
    """What each forward that waits for its backward has skipped."""
    summed: tuple[str, ...] = ()
    """The same for the forwards whose gradients are held."""
    unsynced: bool = False
    zeros: bool = False
    """`zero_grad` has left zeros in place of the gradients."""
    trailing: bool = False
    """There has been a forward since the last backward."""
    past: tuple[Action, ...] = ()
    """The steps of this model; a fresh one starts anew."""
    saved: Save | None = None

    def has(self, *kinds: type) -> bool:
        return any(isinstance(each, kinds) for each in self.past)

    def allows(self, action: Action) -> bool:
        """Whether a plain model would make sense of it, and the libraries' manuals allow it."""
        match action:
            case Accumulate(sync=False):
                return not self.waiting
            case Backward(oldest):
                return len(self.waiting) > oldest
            case Step() | Clip() | Discard() | Halve("gradients"):
                return bool(self.summed) and not self.unsynced
            case Halve("weights") | Move():
                return not (self.waiting or self.unsynced)
            case Freeze():
                return not (self.summed or self.zeros)
            case Save():
                return not self.unsynced
            case Load():
                return self.saved is not None and not self.summed
        return True

    def abandons(self, action: Action) -> bool:
        """Whether it changes the model under forwards that wait."""
        edits = isinstance(action, Summon) and action.edit
        return bool(self.waiting) and (edits or isinstance(action, Step | Freeze | Load))

    def after(self, action: Action) -> Course:
        waiting = () if self.abandons(action) else self.waiting
        now = replace(self, waiting=waiting, past=(*self.past, action))
        match action:
            case Accumulate(sync, skip):
                return replace(now, summed=(*self.summed, skip), unsynced=not sync, trailing=False)
            case Forward(skip):
                return replace(now, waiting=(*waiting, skip), trailing=True)
            case Backward(oldest):
                done = 1 if oldest else len(waiting)
                now = replace(now, summed=self.summed + waiting[:done], waiting=waiting[done:])
                return replace(now, unsynced=False, trailing=False)
            case Evaluate():
                return replace(now, trailing=True)
            case Step(set_to_none):
                return replace(now, summed=(), zeros=not set_to_none)
            case Discard():
                return replace(now, summed=(), zeros=False)
            case Save():
                return replace(now, saved=action)
            case Load(fresh=True):
                return Course(past=(action,), saved=self.saved)
        return now
