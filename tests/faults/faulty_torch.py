"""Adapters for torch's FSDP and for the example, with a fault planted.

    FSDP_FAULT=<a fault's name> pytest --fsdp-impl=tests/faults/faulty_torch.py:FaultyTorch

shows all the clauses that one fault fails, or several, with commas.
Without the variable, `fault_plugin` plants them.
"""

import os

import pytest
from planting import Patcher, faults

from fsdp_conformance.adapters.torch_fsdp1 import TorchAdapter, TorchOrigParamsAdapter
from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter
from tinyfsdp.adapter import TinyAdapter


class Faulty:
    deviations = None

    def __init__(self):
        super().__init__()
        for name in filter(None, os.environ.get("FSDP_FAULT", "").split(",")):
            faults()[name](Patcher(pytest.MonkeyPatch()))


class FaultyTorch(Faulty, TorchAdapter):
    pass


class FaultyOrigParams(Faulty, TorchOrigParamsAdapter):
    pass


class FaultyFsdp2(Faulty, Fsdp2Adapter):
    pass


class FaultyTiny(Faulty, TinyAdapter):
    pass
