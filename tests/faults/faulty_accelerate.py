"""accelerate's adapter with a fault planted; see `faulty_torch`."""

from faulty_torch import Faulty

from fsdp_conformance.adapters.accelerate import AccelerateAdapter


class FaultyAccelerate(Faulty, AccelerateAdapter):
    underlying = None
