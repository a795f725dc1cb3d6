"""The `tmp_path` that a case's ranks share."""

from __future__ import annotations

import re
import uuid
from collections.abc import Sequence
from functools import cached_property

import pytest

from fsdp_conformance.harness.controller.remote import RemoteNode


class SharedFolders:
    def __init__(self, config: pytest.Config, nodes: Sequence[RemoteNode]) -> None:
        self._config = config
        self._nodes = nodes

    def new(self, name: str) -> str:
        factory = self._config._tmp_path_factory  # type: ignore[attr-defined]
        return str(factory.mktemp(re.sub(r"\W", "_", name)[:30]))

    @cached_property
    def problem(self) -> str:
        """Why the ranks cannot share a folder, if they cannot."""
        probe = self.new(uuid.uuid4().hex) if self._nodes else ""
        blind = next((node for node in self._nodes if not node.sees(probe)), None)
        advice = "pass a --basetemp on a file system that the nodes share"
        return f"{blind.name} cannot see the first node's tmp_path; {advice}" if blind else ""
