"""How a case ended, over all its ranks."""

from __future__ import annotations

from dataclasses import dataclass, field

from fsdp_conformance.harness.protocol.messages.ranks import Done
from fsdp_conformance.harness.signals import ErrorKind
from fsdp_conformance.harness.spec.circumstances import Circumstance
from fsdp_conformance.harness.spec.effects import Effect
from fsdp_conformance.harness.spec.status import Alone, Status


@dataclass(frozen=True)
class Outcome:
    status: Status
    summary: str = ""
    """The first cause, with its ranks."""
    details: str = ""
    ranks: list[int] = field(default_factory=list)
    """The ranks at fault."""
    others: list[str] = field(default_factory=list)
    """What the other ranks raised."""
    kinds: list[ErrorKind] = field(default_factory=list)
    """Of what the ranks raised, the first cause first."""
    undeclared: list[str] = field(default_factory=list)
    """The capabilities that the case needs and the adapter lacks."""
    refused: bool = False
    expected: bool = False
    """The test itself expects what each rank raised."""
    memory_fault: bool = False
    """Some rank touched freed storage, in whatever way its device reported that."""
    avoided: list[str] = field(default_factory=list)
    """The features that a search left out of its examples."""
    effect: Effect | None = None
    """Set wherever the library went wrong."""
    site: str = ""
    """The check that failed, or the error and the function that it is from."""
    circumstances: list[Circumstance] = field(default_factory=list)
    capabilities: list[str] = field(default_factory=list)
    """Those that the case asked for before it ended."""
    finding: str = ""
    """That of the known deviation that explains it."""
    alone: Alone | None = None
    depends_on: str = ""
    """The earlier case after which it goes wrong, if it passes alone."""

    output: dict[str, str] = field(default_factory=dict)
    """Under titles such as `stdout rank 0`."""
    done: dict[int, Done] = field(default_factory=dict)
    replaced: str = ""
    """Why the ranks had to be replaced although nothing failed."""
    fatal: bool = False
    """Ranks cannot start at all, or a node is lost, so there is no point in going on."""
    bad_input: str = ""
    """What the case has shown to be wrong with a file of the user's. That stops the run too."""
