"""No harness: one import, one fork and a loop."""

import multiprocessing
import tempfile

import torch.distributed as dist
from workload import CASES, case


def loop(rank, store):
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    for _ in range(CASES):
        case()
    dist.barrier()


with tempfile.TemporaryDirectory() as directory:
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=loop, args=(rank, f"{directory}/store")) for rank in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
