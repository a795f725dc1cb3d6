"""Training as a user would see it: nothing is compared. `test_faults.py` runs this file."""

import os

import pytest
from planting import Patcher, faults

from fsdp_conformance.models import Nested

FAULTS = faults(os.environ["FSDP_FAULT_IMPL"])


@pytest.mark.parametrize("fault", FAULTS)
def test_trains(fsdp_world, monkeypatch, fault):
    FAULTS[fault](Patcher(monkeypatch))
    sharded = fsdp_world.shard(fsdp_world.recipe(Nested, Nested.UNITS))
    plain = Nested()
    for step in range(3):
        batch = [each.to(fsdp_world.device) for each in plain.batch(fsdp_world.generator(step))]
        sharded.backward(sharded.forward(*batch).square().mean())
        sharded.step()
        sharded.zero_grad()
