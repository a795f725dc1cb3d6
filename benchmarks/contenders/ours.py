"""This project's harness."""

import os

import pytest
from workload import CASES, case, stamp


@pytest.mark.parametrize("index", range(CASES))
def test_case(fsdp_world, index):
    case()


@pytest.mark.parametrize("index", range(CASES))
def test_crash(fsdp_world, index):
    if fsdp_world.rank == 0:
        stamp()
        os.abort()
    fsdp_world.gather(None)
