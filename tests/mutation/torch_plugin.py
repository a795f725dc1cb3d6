"""The ranks' side: before each case, change torch's FSDP as the order file says."""

import functools
import json
import os
import runpy
from itertools import groupby
from pathlib import Path

import pytest
import torch_source
from planting import Patcher

ORDER = "FSDP_TORCH_ORDER"
"""Names a file with `faults`, `mutants` or `noting`."""

fault_in = functools.cache(runpy.run_path)


@pytest.fixture(autouse=True)
def changed(monkeypatch):
    path = Path(os.environ[ORDER])
    order = json.loads(path.read_text())
    patcher = Patcher(monkeypatch)
    for file in order.get("faults", ()):
        fault_in(file)["plant"](patcher)
    swaps = list(torch_source.noting()) if order.get("noting") else []
    for file, own in groupby(sorted(order.get("mutants", ())), lambda each: each[0]):
        swaps += torch_source.mutating(file, tuple(number for _, number in own))
    for function, code in swaps:
        monkeypatch.setattr(function, "__code__", code)
    torch_source.reached.clear()
    yield
    with path.with_name("reached").open("a") as file:
        file.write(" ".join(torch_source.reached) + "\n")
