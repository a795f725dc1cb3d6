"""Get a case onto the ranks: once, or for each example of a search."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from functools import partial

import pytest

from fsdp_conformance.harness.adapter.capabilities import Capability
from fsdp_conformance.harness.controller.fork_server import ForkServerError
from fsdp_conformance.harness.controller.outcome import Outcome
from fsdp_conformance.harness.controller.pool import Pool, stopped_by
from fsdp_conformance.harness.controller.remote import RemoteNode
from fsdp_conformance.harness.plugin.case import Case
from fsdp_conformance.harness.plugin.collection import Collection
from fsdp_conformance.harness.plugin.folders import SharedFolders
from fsdp_conformance.harness.plugin.session import Session
from fsdp_conformance.harness.plugin.terminal import lend_terminal
from fsdp_conformance.harness.protocol.messages.ranks import Run
from fsdp_conformance.harness.protocol.processes import item_key
from fsdp_conformance.harness.search.engine import PLAN, Plan, Search
from fsdp_conformance.harness.spec import exhaustion
from fsdp_conformance.harness.spec.status import Status

REFUSED_FIXTURES = frozenset(
    {
        *("cache", "pytester", "testdir", "benchmark"),
        *("record_property", "record_testsuite_property", "record_xml_attribute"),
    }
)
"""These act on pytest's own process, so on a rank their effect would be lost."""
_SLOW_DEADLINES = 5
"""With an empty cache, inductor alone can take minutes."""


class Dispatcher:
    """Owns the pool, which it makes for the first case."""

    def __init__(
        self,
        config: pytest.Config,
        session: Session,
        collection: Collection,
        nodes: Sequence[RemoteNode],
    ) -> None:
        self._config = config
        self._session = session
        self._collection = collection
        self._nodes = nodes
        self._folders = SharedFolders(config, nodes)
        self._pool: Pool | None = None

    @property
    def starts(self) -> int:
        return self._pool.starts if self._pool else 0

    def run(self, case: Case) -> Outcome:
        fixtures = case.test.fixturenames
        if not case.clause and (refused := sorted(REFUSED_FIXTURES.intersection(fixtures))):
            problem = (
                f"the fixture '{refused[0]}' acts on pytest's own process, "
                "so a test that takes fsdp_world cannot use it"
            )
            return Outcome(Status.ERROR, problem)
        if not (mark := case.get_closest_marker("fsdp_search")):
            return self._attempt(case)
        search = Search(
            mark.kwargs["space"],
            self._session.conditions(case.size),
            partial(self._attempt, case),
            self._config.stash.get(PLAN, Plan()),
            mark.kwargs.get("avoids_features", False),
        )
        return search.run(mark.kwargs["examples"])

    def _attempt(self, case: Case, example: str = "") -> Outcome:
        shared = None
        try:
            self._pool = pool = self._pool or self._new_pool()
            if "tmp_path" in case.test.fixturenames:
                if self._folders.problem and case.size > 1:
                    return Outcome(Status.NOT_RUN, self._folders.problem)
                shared = self._folders.new(case.name)
            order = Run(item_key(case.test), case.case_id, shared, example)
            declared = self._session.hello.implementation.capabilities
            is_slow = Capability.ONLY_COMPILED in declared or (case.clause and case.clause.extended)
            outcome = pool.run(order, case.size, _SLOW_DEADLINES if is_slow else 1)
        except ForkServerError as error:
            return stopped_by(error)
        except OSError as error:
            if not (advice := exhaustion.advice(str(error))):
                raise
            return Outcome(Status.ERROR, f"pytest's process cannot run the case: {error}", advice)
        if example and shared:
            shutil.rmtree(shared, ignore_errors=True)  # A search would leave thousands.
        return outcome

    def _new_pool(self) -> Pool:
        session = self._session
        files = dict.fromkeys(str(case.path) for case in self._collection.chosen)
        if reason := session.fork_server.collect(list(files)):
            session.say(f"ranks will start slowly, importing everything anew: {reason}")
        return Pool(
            session.fork_server,
            session.hello.target,
            timeout=session.settings.timeout,
            isolate=session.settings.isolate,
            say=session.say,
            lend=partial(lend_terminal, self._config),
            nodes=self._nodes,
        )

    def release(self) -> None:
        """Stop the ranks and give the devices back. The next case starts them again."""
        if self._pool:
            self._pool.close()
