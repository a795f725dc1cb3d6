"""Fabric's adapter with a fault planted; see `faulty_torch`."""

from faulty_torch import Faulty

from fsdp_conformance.adapters.lightning import FabricAdapter


class FaultyFabric(Faulty, FabricAdapter):
    underlying = None
