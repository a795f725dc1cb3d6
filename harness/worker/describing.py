"""Tell pytest's process, which never imports it, what the adapter declares."""

from __future__ import annotations

import torch

from fsdp_conformance.harness.adapter.base import Adapter
from fsdp_conformance.harness.adapter.capabilities import Capability, CapabilityKind, select
from fsdp_conformance.harness.adapter.settings import texts_of
from fsdp_conformance.harness.protocol.implementation import Implementation
from fsdp_conformance.harness.protocol.messages.fork_server import Hello, Library, Start
from fsdp_conformance.harness.protocol.target import Target
from fsdp_conformance.harness.worker.hardware import device_class


def hello(start: Start, target: Target, adapter: Adapter, cuda_on_sim: bool) -> Hello:
    layers = [adapter]
    while isinstance(below := layers[-1].underlying, Adapter) and below not in layers:
        layers.append(below)
    libraries = [*map(_library, layers)]
    options, defaults = texts_of(adapter.settings), texts_of(type(adapter).settings)
    device_type = device_class(target)(0).torch_device.type if target.plugin else target.device
    declared = sorted(map(str, adapter.capabilities))
    bundles = [
        f"computing in {each.param} comes with buffers in {each.buffer}, also where none is asked"
        for each in adapter.precision_bundles
        if each.buffer
    ]
    implementation = Implementation(
        name=libraries[0].lineage[0],
        version=libraries[0].version,
        adapter=start.impl,
        capabilities=declared,
        undeclared=[each.value for each in Capability if each not in declared],
        shims=[*map(str, adapter.shims(device_type)), *bundles],
        cuda_on_sim=cuda_on_sim,
        traits=select(CapabilityKind.TRAIT, declared),
        waivers=select(CapabilityKind.WAIVER, declared),
        gradient_reduction=adapter.gradient_reduction,
        options=options,
        changed_options=[key for key, text in options.items() if text != defaults.get(key)],
    )
    return Hello(target, implementation, str(torch.__version__), libraries)


def _library(adapter: Adapter) -> Library:
    # A subclass of the torch adapter is not torch, so a name is not inherited.
    own, by_class, *inherited = (vars(each).get("name") for each in (adapter, *type(adapter).mro()))
    name = str(own or by_class or type(adapter).__name__)
    options = {}
    for each in (*reversed(type(adapter).mro()), adapter):
        options.update(texts_of(vars(each).get("settings")))
    return Library(
        lineage=[name, *(str(each) for each in inherited if each)],
        version=str(adapter.version),
        options=options,
        deviations=str(adapter.deviations) if adapter.deviations else None,
    )
