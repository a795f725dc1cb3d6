"""What is settled before any case runs: the adapter, the device and the known deviations."""

from __future__ import annotations

import sys
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import pytest

from fsdp_conformance.harness.adapter.capabilities import NEED_AN_ACCELERATOR, Capability
from fsdp_conformance.harness.controller import rendezvous
from fsdp_conformance.harness.controller.fork_server import ForkServer, ForkServerError
from fsdp_conformance.harness.controller.link import Link
from fsdp_conformance.harness.plugin.options import Settings
from fsdp_conformance.harness.protocol.messages.fork_server import Hello, Library, Start
from fsdp_conformance.harness.protocol.target import SIM
from fsdp_conformance.harness.report.deviation_files import load_deviations
from fsdp_conformance.harness.report.deviations import Deviation, DeviationError
from fsdp_conformance.harness.report.text import inert
from fsdp_conformance.harness.search.space import Conditions, conditions_for
from fsdp_conformance.harness.spec.warning_filters import without_errors


class Session:
    """Each part is made on first use. Whatever is wrong with it is a usage error."""

    def __init__(self, config: pytest.Config, settings: Settings) -> None:
        self._config = config
        self.settings = settings

    @cached_property
    def fork_server(self) -> ForkServer:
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
            share_devices=settings.share_devices,
            caching_allocator=settings.caching_allocator,
            options=settings.options,
        )
        loopback = not (settings.launch and settings.launch.leaves_the_machine)
        server = ForkServer(start, str(invocation.dir), settings.timeout, loopback)
        self._config.add_cleanup(server.close)
        return server

    @cached_property
    def hello(self) -> Hello:
        try:
            return self.fork_server.hello(self.say)
        except ForkServerError as error:
            raise pytest.UsageError(inert(str(error))) from error

    @cached_property
    @without_errors()
    def deviations(self) -> list[Deviation]:
        """The entries that hold for this library's version on this device, then those below it."""
        own, *underlying = self.hello.libraries
        try:
            entries = self._entries(own, self.settings.expect)
            for library in underlying:
                entries += [each.below(library.lineage[0]) for each in self._entries(library)]
        except DeviationError as error:
            raise pytest.UsageError(inert(str(error))) from error
        return entries

    def _entries(self, library: Library, further: Path | None = None) -> list[Deviation]:
        files = [Path(each).resolve() for each in (further, library.deviations) if each]
        device = self.hello.target.device
        return [
            entry
            for path in dict.fromkeys(files)
            for entry in load_deviations(path)
            if entry.holds_for(library.lineage, library.version, device, library.options)
        ]

    @cached_property
    @without_errors()
    def links(self) -> dict[str, Link]:
        """By name: from the first node to all others, or from another to the first."""
        settings, launch = self.settings, self.settings.launch
        if not launch or launch.nodes == 1:
            return {}
        _ = self.fork_server
        self._store = rendezvous.arrive(launch, settings.timeout + 600)
        try:
            facts = rendezvous.facts(self.hello, settings.seed, settings.full_product)
            on_sim = self.hello.target.device == SIM
        except pytest.UsageError as error:
            facts, on_sim = {"problem": str(error)}, False
        patience = settings.timeout + settings.node_timeout
        names = rendezvous.meet(launch, self._store, facts, self.say, patience, one_machine=on_sim)
        peers = [0] if launch.node else range(1, launch.nodes)
        return {names[peer]: Link(launch, peer, settings.node_timeout) for peer in peers}

    def conditions(self, size: int) -> Conditions:
        """What generated examples must keep to at this world size."""
        declared = frozenset(map(Capability, self.hello.implementation.capabilities))
        idle = frozenset() if self.hello.target.is_accelerator else NEED_AN_ACCELERATOR
        conditions = conditions_for(declared - idle, size, self.deviations)
        return replace(conditions, spec=self.settings.spec)

    def say(self, text: str) -> None:
        """Tell the user at once what the run is waiting for."""
        text = inert(text)
        capture = self._config.pluginmanager.get_plugin("capturemanager")
        if capture is None:
            print(f"fsdp: {text}", file=sys.stderr, flush=True)
            return
        with capture.global_and_fixture_disabled():
            print(f"fsdp: {text}", file=sys.stderr, flush=True)
