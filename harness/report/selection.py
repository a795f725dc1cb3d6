"""Which cases a run set out to do, and which a whole run has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from fsdp_conformance.harness.report.model import Environment
from fsdp_conformance.harness.spec.clauses import Clause
from fsdp_conformance.harness.spec.profiles import Profile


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

    def uncollected(self) -> list[str]:
        seen = {clause for clause, _ in self.collected.values()}
        return [clause for clause in self.catalogue if clause not in seen]


@dataclass(frozen=True)
class Required:
    """The cases of a whole run."""

    clauses: dict[str, Clause]
    """By case id, in the order of a run."""
    selection: Selection

    def having(self, ids: Sequence[str]) -> Selection:
        return replace(self.selection, chosen=list(ids))


RequiredIn = Callable[[str, Environment], Required]
"""By the specification's version. Finding them takes a pytest session, which the caller runs."""
