"""What the doctor has to say about one thing."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass
from typing import Literal

from fsdp_conformance.harness.report.text import inert


@dataclass(frozen=True)
class Check:
    grade: Literal["ok", "note", "FAIL"]
    """A note limits what can be shown here. A failure keeps the suite from working."""
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        first, _, more = f"{self.text}\nfix: {self.fix}".removesuffix("\nfix: ").partition("\n")
        lines = [f"{self.grade:5}{self.subject}: {first}", textwrap.indent(more, " " * 5)]
        return inert("\n".join(filter(None, lines)))
