"""Known deviations: the cases that a library is expected to fail, and why."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from fsdp_conformance.harness.report import patterns
from fsdp_conformance.harness.report.model import DeviationRecord
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.spec.memory_faults import MEMORY_FAULT
from fsdp_conformance.harness.spec.scenario_features import ScenarioFeature
from fsdp_conformance.harness.spec.status import Status


class DeviationError(Exception):
    """A file cannot be used; the message has its line and the cause."""


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """One `[[deviation]]`. A condition that is left out always holds."""

    place: str
    """The file and line."""
    reason: str
    clause: tuple[str, ...] = ()
    case: tuple[str, ...] = ()
    link: str = ""
    versions: str = ""
    implementations: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()
    world_sizes: tuple[int, ...] = ()
    min_world_size: int = 1
    status: tuple[str, ...] = ()
    message: str = ""
    message_place: str = ""
    avoid: tuple[ScenarioFeature, ...] | None = None
    """What generated scenarios leave out. With None, what its clauses are about."""
    id: str = ""
    """Of its finding. Entries with one id have one cause, and share the fields below."""
    title: str = ""
    trigger: str = ""
    workaround: str = ""
    docs: str = ""
    fixed_in: str = ""
    options: tuple[tuple[str, tuple[str, ...]], ...] = ()
    """Settings of the adapter, each with the values under which the entry holds."""
    options_place: str = ""
    underlying: str = ""
    """The library whose entry it is, if that lies below the one under test. It then demands no
    failure, since a layer may avoid the fault or never reach it."""

    def below(self, library: str) -> Deviation:
        return replace(self, id=f"{library}/{self.id}", underlying=library)

    def holds_for(
        self,
        names: Sequence[str],
        version: str,
        device: str,
        options: Mapping[str, str] | None = None,
    ) -> bool:
        if self.implementations and not set(names).intersection(self.implementations):
            return False
        if options is not None and not self._holds_under(options):
            return False
        if self.devices and device not in self.devices:
            return False
        if not self.versions:
            return True
        try:
            # A nightly or a vendor's build counts as the release that it is named after.
            return SpecifierSet(self.versions).contains(Version(version).base_version)
        except InvalidVersion:
            raise DeviationError(
                f"{self.place}: `versions` needs the library's version, "
                f"but the adapter's `version` is {version!r}"
            ) from None

    def _holds_under(self, options: Mapping[str, str]) -> bool:
        if unknown := [key for key, _ in self.options if key not in options]:
            raise DeviationError(
                f"{self.options_place}: the adapter has no option {unknown[0][:80]!r}. "
                f"Its options: {', '.join(options) or 'none'}"
            )
        return all(options[key].lower() in values for key, values in self.options)

    def record(self) -> DeviationRecord:
        return msgspec.convert(msgspec.to_builtins(self), DeviationRecord)

    def holds_at(self, size: int) -> bool:
        return size >= self.min_world_size and (not self.world_sizes or size in self.world_sizes)

    def covers(self, case: str, clause: str | None, size: int) -> bool:
        by_clause = clause is not None and any(
            fnmatch.fnmatchcase(clause, glob) for glob in self.clause
        )
        by_case = any(matches_case(case, glob) for glob in self.case)
        return (by_clause or by_case) and self.holds_at(size)

    def explains(self, status: str, summary: str) -> bool:
        """Whether a case went wrong in the way that this entry names."""
        as_named = not self.status or status in self.status
        try:
            return as_named and patterns.is_found(self.message, summary)
        except (TimeoutError, MemoryError):
            raise DeviationError(
                f"{self.message_place}: `message` takes over {patterns.MOST_SECONDS} s to match; "
                "avoid a repeat within a repeat, as in (a+)+"
            ) from None

    def expects_memory_fault(self) -> bool:
        """Whether it names a touch of freed storage, which may raise or crash, by device."""
        statuses = (Status.FAILED, Status.CRASHED)
        return bool(self.message) and any(self.explains(each, MEMORY_FAULT) for each in statuses)


def matches_case(case: str, glob: str) -> bool:
    return fnmatch.fnmatchcase(case, glob.replace("[", "[[]"))  # Brackets are part of a case's id.


def unmatched(
    entries: Sequence[Deviation], selection: Selection, sizes: Sequence[int]
) -> list[str]:
    """The entries that cover no case, and the patterns that name no clause.

    Whatever may belong to another run is left out: to other files, clauses or world sizes.
    """
    cases = [(case, clause, size) for case, (clause, size) in selection.collected.items()]
    absent = {*selection.uncollected(), *selection.left_out}
    clauses = {*selection.catalogue, *absent, *(clause for _, clause, _ in cases if clause)}
    stale = []
    for entry in (each for each in entries if cases and not each.underlying):
        globs = [*entry.clause, *entry.case]
        named = {g: fnmatch.filter(clauses, g.partition("[")[0]) for g in globs if "::" not in g}
        if named and not selection.catalogue:
            continue
        here = all(map(absent.isdisjoint, named.values()))
        if here and any(map(entry.holds_at, sizes)) and not any(entry.covers(*c) for c in cases):
            unused = globs
        else:
            unused = [glob for glob, found in named.items() if not found]
        stale += [f"{entry.place}: {glob}" for glob in unused]
    return stale
