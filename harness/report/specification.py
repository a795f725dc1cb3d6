"""The specification as Markdown, generated from the clauses."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from fsdp_conformance.harness.adapter.capabilities import Capability, CapabilityKind, Situation
from fsdp_conformance.harness.report.scopes import SCOPES
from fsdp_conformance.harness.spec.clauses import AREAS, Clause, Level, catalogue
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.versions import FIRST, LATEST, has_profiles, is_before

_PREAMBLE = """\
# The FSDP specification, version {version}

<!-- Generated from the clauses in suites/: fsdp-conformance spec > docs/specification.md -->

A library is *conformant* on a device if it meets every core clause there, and every optional clause
whose capabilities it declares. Each clause is checked by the test that carries its text, on every
rank. "Must" states a requirement, "should" advice and "may" a freedom. Notes only explain.

| level | clauses | meaning |
|---|---|---|
| core | {core} | What any correct FSDP must do. It cannot be declared unsupported. |
| optional | {optional} | Binding where the capabilities that it needs are declared. |
| recommended | {recommended} | Hard cases that good libraries survive. Never part of the verdict. |

A case that uses an option needs that option's capability too. Without it that case alone is
unsupported. Clause ids are stable.

## Terms

| term | meaning |
|---|---|
{terms}
"""

_PROFILES = """\
## Profiles

A library *meets* a profile if it declares the required capabilities, passes the profile's core and
optional cases, and has no wrong result or lost state in its recommended ones. A case belongs to
the profile that its clause is about, if that requires all the capabilities that the case needs.
Otherwise it belongs to the first below that is about one of them and requires them all, or to none.

| profile | use | required capabilities |
|---|---|---|
"""

_TERMS = {
    "rank, world": "One process with one device, and all of them. N is their number.",
    "plain model": "The user's `nn.Module`, before any library has touched it.",
    "unit": "A module whose parameters, apart from those of units inside it, are gathered and "
    "freed together. A library may divide the model more finely than it was asked to.",
    "root, inner unit": "The outermost unit, and any other. *Nested* means that the root has "
    "parameters of its own as well as an inner unit.",
    "managed, ignored": "Parameters that the library shards and reduces, and those that it is told "
    "to leave alone.",
    "shard": "The part of a unit's state that one rank keeps. It may be padded, uneven or empty.",
    "flat layout": "A unit's parameters are joined before they are cut. Cutting each parameter "
    "by itself is just as right.",
    "padding": "Any cut is legal that leaves a rank no more of a parameter than 1 / N of its rows, "
    "rounded up, then padded to a multiple of 8 elements, and one element more. A clause with a "
    "bound widens its layers with N until that fits its allowance.",
    "gathered, freed": "Whether a rank holds a unit's whole parameters, or only its shard. "
    "torch says *unsharded* and *resharded*.",
    "at rest": "Outside forward, backward and any summon, with no backward still to come.",
    "master weights": "The values that the optimizer updates, in the plain model's own dtype.",
    "summon": "A context in which the user sees whole master weights (`summon_full_params`).",
    "strategy": "*Full* sharding frees each inner unit after its forward (`FULL_SHARD`, ZeRO-3). "
    "*Grad-op* keeps it until its backward (`SHARD_GRAD_OP`, ZeRO-2). *None* shards nothing "
    "(`NO_SHARD`).",
    "hybrid, replica": "R × S sharding has R replicas of the model, each sharded over S ranks "
    "(HSDP).",
    "offload": "Shards, their gradients and the optimizer's step are on the CPU.",
    "reference": "The plain model in float64, run on each rank's own batch, with the managed "
    "gradients averaged over the ranks, or summed if the adapter's `gradient_reduction` says so. "
    "Where a clause speaks of their mean, read their sum then. Buffers, ignored parameters and "
    "per-rank experts stay per rank, "
    "and only SyncBatchNorm sees the joined batch.",
    "match, train correctly": "Outputs, gradients and weights lie within the "
    "[tolerance](writing-tests.md#the-reference) of the reference's. A gradient that is absent "
    "counts as zero.",
    "exactly": "With no tolerance.",
    "refuse, warn": "Raise an error or give a warning, in the words that the adapter declares for "
    "the [situation](#situations).",
}
_KINDS = {
    CapabilityKind.FEATURE: "A *feature* is something that a user can ask for.",
    CapabilityKind.TRAIT: "A *trait* is one of several right ways to behave. Declaring it adds "
    "clauses, and lacking it is no limit.",
    CapabilityKind.WAIVER: "A *waiver* loosens a bound, and the verdict names it.",
}


def render(version: str = LATEST) -> str:
    clauses = catalogue(version)
    counts = Counter(clause.level for clause in clauses)
    terms = "\n".join(f"| {term} | {meaning} |" for term, meaning in _TERMS.items())
    levels = {level.value: counts[level] for level in Level}
    parts = [_PREAMBLE.format(version=version, terms=terms, **levels)]
    parts += [_PROFILES + "".join(map(_profile, SCOPES))] * has_profiles(version)
    for area, members in groupby(clauses, lambda clause: clause.id.partition(".")[0]):
        parts += [f"## {area}\n\n{AREAS[area]}\n", *(_clause(each, version) for each in members)]
    parts.append("## Capabilities\n")
    for kind, text in _KINDS.items():
        parts += [f"{text}\n", _table(each for each in Capability if each.kind == kind)]
    return "\n".join([*parts, "## Situations\n", _table(Situation)])


def _table(names: Iterable[Capability | Situation]) -> str:
    rows = "".join(f"| `{each}` | {each.meaning} |\n" for each in names)
    return f"| name | meaning |\n|---|---|\n{rows}"


def _profile(name: Profile) -> str:
    required = ", ".join(f"`{each}`" for each in sorted(SCOPES[name].required)) or "none"
    return f"| `{name}` | {SCOPES[name].use} | {required} |\n"


def _clause(clause: Clause, version: str) -> str:
    needs = f"; needs {', '.join(f'`{each}`' for each in clause.needs)}" if clause.needs else ""
    needs += f"; since {clause.since}" * (clause.since != FIRST)
    needs += "; only under `--fsdp-extended`" * clause.extended
    earlier = [(v, level) for v, level in clause.earlier_levels.items() if is_before(v, version)]
    needs += "".join(f"; {level} in {each}" for each, level in earlier)
    note = f"\nNote: {clause.note}\n" if clause.note else ""
    return f"### `{clause.id}`\n\n*{clause.level.capitalize()}*{needs}. {clause.text}\n{note}"
