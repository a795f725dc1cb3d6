"""What is settled before any case runs: the adapter, the device and the known deviations."""

from __future__ import annotations

import fnmatch
import sys
import tempfile
import uuid
from functools import cached_property
from pathlib import Path

import pytest

from fsdp_conformance.harness.adapter.capabilities import NEED_AN_ACCELERATOR, Capability
from fsdp_conformance.harness.clauses import catalogue
from fsdp_conformance.harness.messages import Hello, Start
from fsdp_conformance.harness.nodes import muster
from fsdp_conformance.harness.nodes.link import Link
from fsdp_conformance.harness.plugin.options import Settings
from fsdp_conformance.harness.pool.template import Template, TemplateError
from fsdp_conformance.harness.report.deviations import Deviation, DeviationError, load_deviations
from fsdp_conformance.harness.search.space import Conditions


class Stage:
    """Each part is made on first use. Whatever is wrong with it is a usage error."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self.settings = settings

    @cached_property
    def template(self) -> Template:
        settings, invocation = self.settings, self._config.invocation_params
        start = Start(
            impl=str(settings.impl),
            device=settings.device,
            backend=settings.backend,
            sim_devices=settings.sim_devices,
            most_ranks=max(settings.world_sizes),
            seed=settings.seed,
            debug_rank=settings.debug_rank,
            args=[str(arg) for arg in invocation.args],
            sys_path=[str(entry) for entry in sys.path],
            scratch=str(Path(tempfile.gettempdir(), f"fsdp-conformance-{uuid.uuid4().hex}")),
            share_devices=settings.share_devices,
            caching_allocator=settings.caching_allocator,
        )
        loopback = not (settings.launch and settings.launch.leaves_the_machine)
        template = Template(start, str(invocation.dir), settings.timeout, loopback)
        self._config.add_cleanup(template.close)
        return template

    @cached_property
    def hello(self) -> Hello:
        try:
            return self.template.hello(self.say)
        except TemplateError as error:
            raise pytest.UsageError(str(error)) from error

    @cached_property
    def deviations(self) -> list[Deviation]:
        """The entries that hold for this library's version on this device."""
        implementation, device = self.hello.implementation, self.hello.target.device
        files = [Path(each) for each in (self.settings.expect, implementation.deviations) if each]
        try:
            return [
                entry
                for path in dict.fromkeys(each.resolve() for each in files)
                for entry in load_deviations(path)
                if entry.holds_for(implementation.lineage, implementation.version, device)
            ]
        except DeviationError as error:
            raise pytest.UsageError(str(error)) from error

    @cached_property
    def links(self) -> dict[str, Link]:
        """By name: from the first node to all others, or from another to the first."""
        settings, launch = self.settings, self.settings.launch
        if not launch or launch.nodes == 1:
            return {}
        _ = self.template
        self._store = muster.arrive(launch, settings.timeout + 600)
        try:
            facts = muster.facts(self.hello, settings.seed, settings.full_product)
        except pytest.UsageError as error:
            facts = {"problem": str(error)}
        patience = settings.timeout + settings.node_timeout
        names = muster.muster(launch, self._store, facts, self.say, patience)
        peers = [0] if launch.node else range(1, launch.nodes)
        return {names[peer]: Link(launch, peer, settings.node_timeout) for peer in peers}

    def conditions(self, size: int) -> Conditions:
        """What generated examples must keep to at this world size."""
        declared = frozenset(map(Capability, self.hello.implementation.capabilities))
        idle = NEED_AN_ACCELERATOR if self.hello.target.device == "cpu" else frozenset()
        clauses = [each.id for each in catalogue()]
        entries = [entry for entry in self.deviations if entry.holds_at(size)]
        deviating = frozenset(
            clause
            for entry in entries
            for glob in (*entry.clause, *entry.case)
            for clause in fnmatch.filter(clauses, glob.partition("[")[0])
        )
        cases = frozenset(glob for entry in entries for glob in entry.case)
        return Conditions(declared - idle, size, deviating, cases)

    def say(self, text: str) -> None:
        """Tell the user at once what the run is waiting for."""
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture is None:
            print(f"fsdp: {text}", file=sys.stderr, flush=True)
            return
        with capture.global_and_fixture_disabled():
            print(f"fsdp: {text}", file=sys.stderr, flush=True)
