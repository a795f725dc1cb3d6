"""Under xdist only the workers collect. Each tells the controller at once, since it may die."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.plugin import records
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.protocol.codec import decode, encode
from fsdp_conformance.harness.report.model import CaseRecord
from fsdp_conformance.harness.report.selection import Selection
from fsdp_conformance.harness.spec.status import Status

_CHANNEL = "fsdp_channel"


@dataclass(frozen=True)
class _Collected:
    selection: Selection
    if_lost: dict[str, CaseRecord]
    """By node id: the record of a case whose worker dies."""


class XdistWorkers:
    """The plugin that does so, on both sides."""

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self._if_lost: dict[str, CaseRecord] = {}

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_CHANNEL] = channel = node.gateway.newchannel()
        channel.setcallback(self._hear)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        yield
        if channel := getattr(session.config, "workerinput", {}).get(_CHANNEL):
            lost, chosen = Outcome(Status.ERROR), self._collection.chosen
            if_lost = {case.nodeid: records.of_case(case, lost, 0, "") for case in chosen}
            channel.send(encode(_Collected(self._collection.selection, if_lost)))

    def _hear(self, text: str) -> None:
        collected = decode(text, _Collected)
        self._collection.selection = collected.selection
        self._if_lost = collected.if_lost

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport) -> None:
        if record := self._if_lost.get(crashitem):
            message = f"the xdist worker that ran the case died\n\n{report.longreprtext}"
            records.attach(report, replace(record, message=message), records.RunNotes())
