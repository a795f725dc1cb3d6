"""A rank process: installs the simulator, then runs the tests that conftest.py sends it."""

import contextlib
import faulthandler
import functools
import runpy
import sys
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from fsdp_conformance import simulator


def serve(library, store, rank, size, connection):
    simulator.install(library, device_count=size)
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(
        simulator.BACKEND,
        store=dist.FileStore(store, size),
        rank=rank,
        world_size=size,
        timeout=timedelta(seconds=40),
    )
    fixtures = {"rank": rank, "sim": torch.device("sim", rank)}
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            load(path)[name](**{key: fixtures.get(key, value) for key, value in arguments.items()})
        except (Exception, pytest.fail.Exception, CheckpointException):
            connection.send(traceback.format_exc())
        else:
            connection.send(None)


if __name__ == "__main__":
    faulthandler.enable()
    library, store, rank, size, descriptor = sys.argv[1:]
    with contextlib.suppress(EOFError):
        serve(Path(library), store, int(rank), int(size), Connection(int(descriptor)))
