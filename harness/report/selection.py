"""Which cases a run set out to do, and which a whole run has."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace

from fsdp_conformance.harness.report.model import Report
from fsdp_conformance.harness.spec.clauses import Clause
from fsdp_conformance.harness.spec.default_run import left_to_full_product
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.versions import is_in_release


@dataclass(frozen=True)
class Selection:
    chosen: list[str] = field(default_factory=list)
    """The ids of the cases to run."""
    collected: dict[str, tuple[str | None, int]] = field(default_factory=dict)
    """The clause and world size of each case, filtered out or not."""
    catalogue: list[str] = field(default_factory=list)
    """The ids of all clauses of the specification. Empty if no clause was collected."""
    broken: bool = False
    """Some file could not be collected, so `catalogue` is empty too."""
    profiles: dict[str, Profile] = field(default_factory=dict)
    """By case id, for those of `collected` that count against one."""
    left_out: list[str] = field(default_factory=list)
    """The clauses that only a later specification has, or only an extended run."""
    redundant: frozenset[str] = frozenset()
    """The ids of the cases that only the full product has. A run is whole without them."""

    def spared(self) -> list[str]:
        """The redundant cases that are not run, of the clauses that are."""
        clauses = {self.collected[name][0] for name in self.chosen}
        left = sorted(self.redundant.intersection(self.collected).difference(self.chosen))
        return [name for name in left if self.collected[name][0] in clauses]

    def uncollected(self) -> list[str]:
        seen = {clause for clause, _ in self.collected.values()}
        return [clause for clause in self.catalogue if clause not in seen]


@dataclass(frozen=True)
class Required:
    """The cases of a whole run."""

    clauses: dict[str, Clause]
    """By case id, in the order of a run, with those that are redundant."""
    selection: Selection

    def missing_from(self, present: Container[str]) -> list[str]:
        redundant = self.selection.redundant
        return [name for name in self.clauses if name not in present and name not in redundant]

    def having(self, ids: Sequence[str]) -> Selection:
        return replace(self.selection, chosen=list(ids))

    def of_release(self, report: Report) -> Required:
        """Without the revisions that came after the report's release, and of which it has no
        case."""
        seen = {self.clauses[case.id].since for case in report.cases if case.id in self.clauses}
        kept = {
            name: each
            for name, each in self.clauses.items()
            if each.since in seen or is_in_release(each.since, report.suite_version)
        }
        whole = self.selection
        selection = Selection(
            collected={name: whole.collected[name] for name in kept},
            catalogue=list(dict.fromkeys(each.id for each in kept.values())),
            profiles={name: each for name, each in whole.profiles.items() if name in kept},
            redundant=redundant_in(report),
        )
        return Required(kept, selection)


def redundant_in(report: Report) -> frozenset[str]:
    full_product = report.environment.full_product
    return left_to_full_product(report.spec_version, full_product, report.suite_version)


RequiredIn = Callable[[Report], Required]
"""Those of a run like the report's. Finding them takes a pytest session, which the caller runs."""
