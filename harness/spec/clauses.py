"""Clauses, and the marks that put them and their world sizes on a test."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from types import EllipsisType
from typing import TypeVar, cast

import pytest

from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.versions import (
    FIRST,
    LATEST,
    REVISIONS,
    VERSIONS,
    is_before,
    version_of,
)
from fsdp_conformance.harness.spec.warning_filters import without_errors

SUITES = "fsdp_conformance.suites"
AREAS = {
    "wrap": "Dividing a model into units, and its state among ranks.",
    "rewrap": "Wrapping a model that has been wrapped and trained.",
    "ignored": "Modules that the library leaves alone.",
    "summon": "Making parameters whole for a while.",
    "device": "Where a module lives and computes.",
    "sync": "Starting all ranks from rank 0's state.",
    "precision": "Computing in less than full precision.",
    "train": "Outputs, gradients and weights over several steps.",
    "call": "What goes into a unit and comes out of it, and the ways to call and differentiate it.",
    "module": "What modules hold, and what is done to them once they are sharded.",
    "optim": "torch's optimizers, and what users do to gradients and weights around a step.",
    "finetune": "Frozen weights beside trainable ones. *LoRA* is a small decoder whose own weights "
    "are frozen, with a trainable update of low rank beside some of them.",
    "scale": "Large units, many units, long runs and more ranks. Nothing in these clauses is "
    "rounded, so every comparison is exact.",
    "accumulate": "Several backward passes before one step.",
    "clip": "Clipping by the norm of all gradients.",
    "state": "Saving and loading the model and its optimizer.",
    "init": "Initialising a model that was built without memory.",
    "hybrid": "Sharding within groups of ranks, and replicating across them.",
    "memory": "The bytes that a rank's device holds. A layer of U bytes has a *share* of U / N. "
    "Each figure is bounded twice: by what one more layer may add, and in all, with a few units to "
    "spare for what is gathered and being reduced. For [padding](#terms) a layer may add 3% of U, "
    "and at most an eighth of a share where no whole copy is allowed. An allocator that rounds may "
    "add what CUDA's does: 511 bytes to a tensor, and 1 MiB more to one of over 1 MiB.",
    "comm": "The bytes on the wire in one step, for a model of P bytes. All-gathers and broadcasts "
    "count as *gathered*. Reduce-scatters and reduces count as *reduced*, and all-reduces twice. "
    "3% of P is allowed for [padding](#terms). Traffic that demonstrably goes around "
    "`torch.distributed` cannot be counted, and makes these clauses `not-run`.",
    "stream": "Ordering among a device's streams. A *race* is a pair of accesses to one byte, one "
    "a write, that no wait orders, or memory that can be reused while a stream still needs it. "
    "`sim` checks the ordering; on GPUs, delays make races show as wrong results. A real device "
    "counts only where a planted race has shown under those delays.",
    "parallel": "Sharding beside tensor, expert, pipeline and context parallelism, and other ways "
    "to lay out shards. Every rank compares the whole model with the unsharded reference.",
    "compile": "Sharding with `torch.compile`. A unit that was to be compiled must not run as "
    "plain Python. Where no plain function compiles, the cases are `not-run`.",
    "subclass": "Parameters that are tensor subclasses, or hold quantised weights.",
    "loop": "Whole runs through `Adapter.fit`: a library's own loop, or its own calls for "
    "accumulating and clipping. They are judged by the state at the end, and by what the "
    "optimizer holds after each step.",
    "generated": "Models, options and sequences of steps that are drawn at random.",
}
"""In the specification's order."""

_DEFAULTS = {
    **dict.fromkeys(
        ["train", "call", "module", "optim", "scale", "accumulate", "stream", "loop"],
        (Profile.TRAINING, Effect.WRONG_RESULT),
    ),
    **dict.fromkeys(["memory", "comm"], (Profile.MEMORY, Effect.WASTE)),
    **dict.fromkeys(["sync", "clip"], (Profile.WRAPPER_API, Effect.WRONG_RESULT)),
    **dict.fromkeys(
        ["rewrap", "ignored", "summon", "device"], (Profile.WRAPPER_API, Effect.INTERFACE)
    ),
    "wrap": (Profile.TRAINING, Effect.INTERFACE),
    "precision": (Profile.MIXED_PRECISION, Effect.WRONG_RESULT),
    "state": (Profile.CHECKPOINTING, Effect.INTERFACE),
    "finetune": (Profile.FINE_TUNING, Effect.WRONG_RESULT),
    "init": (Profile.META_INIT, Effect.WRONG_RESULT),
    "hybrid": (Profile.HYBRID, Effect.WRONG_RESULT),
    "parallel": (Profile.PARALLEL, Effect.WRONG_RESULT),
    "compile": (Profile.COMPILE, Effect.WASTE),
    "subclass": (Profile.SUBCLASS, Effect.WRONG_RESULT),
}
"""The profile and the effect of an area's clauses, unless they name others."""

Test = TypeVar("Test", bound=Callable[..., object])
Uses = Iterable[StrEnum] | Callable[..., Iterable[StrEnum]]


class Level(StrEnum):
    """How much a clause weighs in the verdict."""

    CORE = "core"
    """Every implementation must pass; it cannot be declared unsupported."""
    OPTIONAL = "optional"
    """Must pass where the capabilities are declared."""
    RECOMMENDED = "recommended"
    """Reported, and never part of the verdict."""


@dataclass(frozen=True)
class Clause:
    """One requirement of the specification."""

    id: str
    level: Level
    text: str
    """The normative sentences: the first paragraph of the test's docstring."""
    note: str
    """The rest of the docstring: why the check is as strict or as lenient as it is."""
    needs: tuple[StrEnum, ...]
    """Capabilities."""
    uses: Uses = ()
    profile: Profile | None = None
    effect: Effect = Effect.WRONG_RESULT
    since: str = FIRST
    earlier_levels: Mapping[str, Level] = field(default_factory=dict)
    extended: bool = False

    def in_version(self, version: str) -> Clause | None:
        """The clause as that specification has it, if it does."""
        if is_before(version, version_of(self.since)):
            return None
        levels = [self.earlier_levels.get(each) for each in VERSIONS[VERSIONS.index(version) :]]
        return replace(self, level=next(filter(None, levels), self.level))


def clause(
    id: str,
    level: Level,
    *,
    needs: Iterable[StrEnum] = (),
    uses: Uses = (),
    profile: Profile | EllipsisType | None = ...,
    effect: Effect | None = None,
    since: str = FIRST,
    earlier_levels: Mapping[str, Level] | None = None,
    extended: bool = False,
) -> Callable[[Test], Test]:
    """Make a test the check of clause `id`, whose text is the test's docstring.

    `uses` has the capabilities that a case asks for beside `needs` and its options, or is a
    function of its parameters that gives them. `profile` is what the clause is about, and `effect`
    what it means if one of its own assertions fails; both default to its area's. `since` is the
    specification or revision that brought it, and `earlier_levels` has a level up to each earlier
    specification. An `extended` clause is slow or needs other packages, and runs only under
    `--fsdp-extended`.
    """
    needed, earlier = tuple(needs), earlier_levels or {}
    usual = _DEFAULTS.get(id.partition(".")[0], (None, Effect.WRONG_RESULT))
    if unknown := sorted({since}.difference(REVISIONS) | set(earlier).difference(VERSIONS)):
        raise ValueError(f"{id} names the specification {unknown[0]!r}; known are {REVISIONS}")
    if not re.fullmatch(r"[a-z][a-z0-9_]*\.[a-z0-9_]+", id):
        raise ValueError(f"a clause id looks like 'area.some_name', not {id!r}")
    if level == Level.CORE and needed:
        raise ValueError(f"{id} is core, so it cannot depend on a capability")

    def decorate(test: Test) -> Test:
        text, _, note = (inspect.getdoc(test) or "").partition("\n\n")
        if not text:
            raise ValueError(f"{id} needs a docstring: it is the clause's text")
        made = Clause(
            *(id, Level(level), " ".join(text.split()), " ".join(note.split()), needed),
            uses=uses,
            profile=usual[0] if profile is ... else profile,
            effect=effect or usual[1],
            since=since,
            earlier_levels=earlier,
            extended=extended,
        )
        return cast(Test, pytest.mark.fsdp_clause(made)(test))

    return decorate


def world_size(*sizes: int) -> pytest.MarkDecorator:
    """Run a test at exactly these world sizes, whatever `--fsdp-world-size` says."""
    return pytest.mark.fsdp_world_size(*sizes)


def min_world_size(size: int) -> pytest.MarkDecorator:
    """Run a test at the requested world sizes from `size` up, or at `size` if there is none."""
    return pytest.mark.fsdp_world_size(min=size)


@without_errors()
def catalogue(version: str = LATEST) -> list[Clause]:
    """Every clause of a specification, by area and then in the order written."""
    found = []
    for module in pkgutil.iter_modules(importlib.import_module(SUITES).__path__):
        if module.name.startswith("test_"):
            for test in vars(importlib.import_module(f"{SUITES}.{module.name}")).values():
                if inspect.isfunction(test):
                    marks = getattr(test, "pytestmark", ())
                    found += [mark.args[0] for mark in marks if mark.name == "fsdp_clause"]
    held = filter(None, (each.in_version(version) for each in found))
    return sorted(held, key=lambda each: area_order(each.id))


def is_built_in(test: pytest.Item) -> bool:
    """Whether it is one of the specification's, and not a user's own."""
    return isinstance(test, pytest.Function) and test.function.__module__.startswith(SUITES)


def area_order(clause_id: str) -> int:
    """A sort key that puts areas in the specification's order, and vendors' own areas last."""
    area = clause_id.partition(".")[0]
    return list(AREAS).index(area) if area in AREAS else len(AREAS)
