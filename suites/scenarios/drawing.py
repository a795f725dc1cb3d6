"""Hypothesis's strategies for scenarios.

Steps are drawn freely, and those that make no sense where they stand are then left out. So nothing
is ever rejected.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from hypothesis import strategies as st

from fsdp_conformance.harness import Capability, Conditions
from fsdp_conformance.models.trees import Node
from fsdp_conformance.suites._saving import SHARDED, WHOLE
from fsdp_conformance.suites.scenarios import language as say
from fsdp_conformance.suites.scenarios.confining import confine

T = TypeVar("T")
Needs = Mapping[T, tuple[Capability, ...]]
C = Capability

_DEPTH = 3
_MOST_STEPS = 16
_OPTIONS: dict[str, Needs[Any]] = {
    "width": dict.fromkeys((3, 5, 2, 1), ()),
    "input_grad": {False: (), True: ()},
    "optimizer": dict.fromkeys(("sgd", "momentum", "adam", "adamw"), ()),
    "strategy": {"full": (), "grad-op": (C.SHARD_GRAD_OP,), "none": (C.NO_SHARD,)},
    "prefetch": {
        "default": (),
        "off": (C.PREFETCH_OFF,),
        "backward": (C.BACKWARD_PREFETCH,),
        "forward": (C.FORWARD_PREFETCH,),
    },
    "precision": {
        "fp32": (),
        "bf16": (C.MIXED_PRECISION,),
        "bf16+fp32": (C.MIXED_PRECISION, C.REDUCE_DTYPE),
    },
    "peek": {False: (), True: ()},
    "offload": {False: (), True: (C.CPU_OFFLOAD,)},
}
_LATER_OPTIONS: dict[str, Needs[Any]] = {
    "width": dict.fromkeys((3, 5, 2, 1, 8), ()),
    "optimizer": dict.fromkeys(("sgd", "momentum", "adam", "adamw", "fused", "rmsprop"), ()),
}
_TUNINGS: Needs[Any] = {None: (), **dict.fromkeys(range(32), (C.TUNINGS,))}
_TRAIN = (say.Accumulate(), say.Step())
_SAVES: Needs[Any] = {
    "model": (C.STATE_DICT, C.LOAD_STATE_DICT),
    "whole": WHOLE.needs,
    "sharded": SHARDED.needs,
}


class _Drawer:
    def __init__(
        self, draw: Callable[[st.SearchStrategy[Any]], Any], conditions: Conditions
    ) -> None:
        self._draw = draw
        self._conditions = conditions
        self._wide = conditions.spec != "0.1"

    def _possible(self, choices: Needs[T]) -> list[T]:
        return [v for v, needs in choices.items() if self._conditions.capabilities >= set(needs)]

    def _pick(self, choices: Needs[T], plain: int = 1) -> T:
        """One of the possible `choices`. The first is `plain` times as likely as another."""
        first, *others = self._possible(choices)
        picked: T = self._draw(st.sampled_from([first] * plain + others))
        return picked

    def scenario(self) -> say.Scenario:
        size = self._conditions.world_size
        offered = _OPTIONS | _LATER_OPTIONS if self._wide else _OPTIONS
        options = {name: self._pick(choices, 2) for name, choices in offered.items()}
        hybrids: Needs[Any] = {
            count: (C.HYBRID,) for count in range(1, size + 1) if size % count == 0
        }
        replicas = self._pick({None: (), **hybrids}, 6)
        model = replace(self._draw(self._nodes(_DEPTH)), unit=False, twice=False, checkpoint="no")
        model = replace(model, call="position")
        replicas = None if options["strategy"] == "none" else replicas
        scenario = say.Scenario(model=model, replicas=replicas, **options)
        phrases = self._draw(st.lists(self._phrases(scenario), min_size=3, max_size=_MOST_STEPS))
        steps = tuple(action for phrase in phrases for action in phrase)
        scenario = replace(scenario, steps=steps)
        if self._wide:
            scenario = self._resuming(replace(scenario, tuning=self._pick(_TUNINGS, 64)))
        return confine(scenario, self._conditions)

    def _resuming(self, scenario: say.Scenario) -> say.Scenario:
        """One in three begins by resuming under an optimizer with state. So does the simplest,
        which every search draws first."""
        kinds = [kind for kind in self._possible(_SAVES) if kind != "model"]
        if not (kinds and self._draw(st.sampled_from([True, False, False]))):
            return scenario
        save = say.Save(self._draw(st.sampled_from(kinds)))
        load = say.Load(fresh=self._draw(st.sampled_from([True, True, False])))
        optimizer = "momentum" if scenario.optimizer == "sgd" else scenario.optimizer
        steps = (*_TRAIN, save, *_TRAIN * (not load.fresh), load, *_TRAIN * 2, *scenario.steps)
        return replace(scenario, optimizer=optimizer, steps=steps)

    def _nodes(self, depth: int) -> st.SearchStrategy[Node]:
        rarely = st.sampled_from([False] * 6 + [True])
        reentrant: list[Any] = self._possible({"reentrant": (C.REENTRANT_CHECKPOINT,)})
        children = st.lists(self._nodes(depth - 1), max_size=depth) if depth > 1 else st.just([])
        calls = st.sampled_from(["position"] * 3 + ["keyword", "tuple", "dict"])
        return st.builds(
            Node,
            layer=st.sampled_from(["linear"] * 3 + ["scalar", "none"]),
            unit=st.sampled_from([False, True, True]),
            children=children.map(tuple),
            frozen=rarely,
            spare=rarely,
            twice=rarely,
            checkpoint=st.sampled_from(["no"] * 8 + ["plain", *reentrant]),
            **({"call": calls, "hooked": rarely} if self._wide else {}),
        )

    def _phrases(self, scenario: say.Scenario) -> st.SearchStrategy[tuple[say.Action, ...]]:
        """Single steps, and the runs of steps that training is made of."""
        paths = [path for path, _ in scenario.model.walk()]
        units = scenario.units

        def of(choices: Needs[Any]) -> st.SearchStrategy[Any]:
            return st.sampled_from(self._possible(choices))

        def maybe(capability: Capability, plain: bool) -> st.SearchStrategy[bool]:
            return of({plain: (), not plain: (capability,)})

        skips = st.sampled_from([""] * 3 * len(paths) + paths)
        accumulate = st.builds(say.Accumulate, skip=skips)
        step = st.builds(say.Step, st.sampled_from([True, True, False]))
        forward, backward = st.builds(say.Forward, skips), st.builds(say.Backward, st.booleans())
        singles: list[st.SearchStrategy[say.Action]] = [accumulate, st.just(say.Evaluate()), step]
        singles += [forward, backward, st.just(say.Discard())]
        runs: list[st.SearchStrategy[tuple[say.Action, ...]]] = [
            st.tuples(accumulate, step),
            st.tuples(accumulate, step, accumulate),
        ]
        has = self._conditions.capabilities.__contains__
        if self._wide:
            edits: Needs[Any] = {
                say.Halve(): (),
                say.Evaluate(inference=True): (),
                **dict.fromkeys([say.Halve("gradients"), say.Halve("weights")], (C.ROOT_MODULE,)),
                say.Move(): (C.ROOT_MODULE,),
            }
            singles += [of(edits), of(dict(edits))]
        if has(C.NO_SYNC):
            singles.append(st.builds(say.Accumulate, st.just(False), skips))
        if has(C.CLIP):
            singles.append(st.builds(say.Clip, st.sampled_from(["2", "1", "inf"])))
        if has(C.FREEZE_LATER) and units:
            singles.append(st.builds(say.Freeze, st.sampled_from(units), st.booleans()))
        if has(C.SUMMON):
            unit = of({"": (), **dict.fromkeys(units, (C.SUMMON_UNIT,))})
            recurse, edit = maybe(C.SUMMON_NON_RECURSIVE, True), maybe(C.SUMMON_WRITEBACK, False)
            singles.append(st.builds(say.Summon, unit, recurse, edit))
        if self._possible(_SAVES):
            save, load = st.builds(say.Save, of(_SAVES)), st.builds(say.Load, st.booleans())
            singles += [save, load]
            runs += [st.tuples(step, save, load)]
        anything = st.one_of(singles)
        runs += [
            st.tuples(forward, anything, st.just(say.Backward())),
            st.tuples(accumulate, anything, step, accumulate),
        ]
        return st.one_of(*(st.tuples(each) for each in singles), *runs)


@st.composite
def scenarios(draw: st.DrawFn, conditions: Conditions) -> say.Scenario:
    return _Drawer(draw, conditions).scenario()
