"""Before anything runs, the nodes show each other what they would run."""

from __future__ import annotations

import hashlib
import json
import socket
import time
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from fsdp_conformance.harness.protocol.launch import Launch
from fsdp_conformance.harness.protocol.messages.fork_server import Hello

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

Facts = Mapping[str, str]
"""Plain JSON, so that nodes of any two releases can tell each other that they differ."""

_PARTS = ("adapters", "harness", "models", "simulator", "suites")
_OWN = ("host", "problem")
_LONGEST = 2000
"""Seconds. Another node may have to build the simulator first."""


def facts(hello: Hello, seed: int, full_product: bool) -> Facts:
    library = hello.implementation
    return {
        "the suite": f"{version('fsdp-conformance')} (sources {_digest()})",
        "torch": hello.torch,
        "the library": library.title,
        "the capabilities": ", ".join(library.capabilities),
        "the device": f"{hello.target.device} over {hello.target.backend}",
        "the CPU backend": "on" if hello.target.cpu_backend else "off",
        "the sharing of devices": "on" if hello.target.poses_as_hosts else "off",
        "sim's allocator": "caching" if hello.target.caching_allocator else "exact",
        "the options": f"seed {seed}{', full product' * full_product}",
    }


def _digest() -> str:
    """Two commits can have one version number."""
    digest = hashlib.sha256()
    for part in _PARTS:
        root = Path(import_module(f"fsdp_conformance.{part}").__path__[0])
        for path in sorted(root.rglob("*")):
            if path.suffix in (".py", ".toml", ".cpp", ".h"):
                digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def arrive(launch: Launch, seconds: float) -> Store:
    """Join the store, and show that this node has come as far as running the suite."""
    try:
        store = launch.connect(seconds, serve=launch.node == 0 and not launch.agent_store)
        store.set(f"arrived/{launch.node}", "")
    except RuntimeError as error:
        raise pytest.UsageError(
            f"node {launch.node} cannot reach torchrun's store at {launch.host}:{launch.port}; "
            f"torchrun's --local-addr on the first node sets that address. {error}"
        ) from error
    return store


def meet(
    launch: Launch,
    store: Store,
    mine: Facts,
    say: Callable[[str], None],
    patience: float,
    *,
    one_machine: bool,
) -> list[str]:
    """Each node's name. Raises the same usage error on every node, if they do not fit together.

    `patience` is the seconds that another node may still take to arrive. `one_machine` is
    for `sim`.
    """
    try:
        store.set(f"facts/{launch.node}", json.dumps({**mine, "host": socket.gethostname()}))
        everyone = [_facts_of(node, store, say, patience) for node in range(launch.nodes)]
        store.add("met", 1)
        # A refusal may take the store with it, so it waits until all have read.
        _wait(lambda: store.add("met", 0) >= launch.nodes, 10)
    except RuntimeError as error:
        raise pytest.UsageError(f"a node was lost before the run began: {error}") from error
    names = [
        f"node {node} ({each.get('host', 'not heard from')})" for node, each in enumerate(everyone)
    ]
    for name, each in zip(names, everyone, strict=True):
        if "problem" in each:
            raise pytest.UsageError(f"{name} cannot start: {each['problem']}")
    first = everyone[0]
    for name, each in zip(names, everyone, strict=True):
        for key in dict.fromkeys([*first, *each]):
            if key not in _OWN and each.get(key) != first.get(key):
                raise pytest.UsageError(
                    f"the nodes differ in {key}: {names[0]} has {first.get(key)}, "
                    f"and {name} has {each.get(key)}"
                )
    if one_machine and len({e["host"] for e in everyone}) > 1:
        raise pytest.UsageError(
            "sim's ranks talk over loopback, so all nodes must be on one machine. "
            "Across machines, pass --fsdp-device=cuda, or without GPUs --fsdp-device=cpu."
        )
    return names


def _facts_of(node: int, store: Store, say: Callable[[str], None], patience: float) -> Facts:
    key = f"facts/{node}"
    if not _wait(lambda: store.check([key]), 10):
        say(f"waiting for node {node}")
        if not _wait(lambda: store.check([key]) or store.check([f"arrived/{node}"]), patience):
            return {"problem": "it never started the suite; its own output says why"}
        if not _wait(lambda: store.check([key]), _LONGEST):
            return {"problem": "it never became ready"}
    found: Facts = json.loads(store.get(key))
    return found


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    """Unlike the store's own wait, this lets a signal through."""
    deadline = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return met
