"""How every reproduction starts a rank. It needs torch and, for `sim`, the simulator.

A script's arguments are its rank, the world size, and a new path for the rendezvous file:

    python SCRIPT 0 2 /tmp/store & python SCRIPT 1 2 /tmp/store
"""

import sys

import torch
import torch.distributed as dist

rank, size, STORE = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]


def join(device="cpu", *, as_cuda=False):
    """Join the default group. With `as_cuda`, calls that name CUDA go to the simulator."""
    backend = "gloo"
    if device == "sim":
        from fsdp_conformance import simulator

        simulator.install(simulator.build(print), size)
        if as_cuda:
            simulator.stand_in_for_cuda()
        torch.accelerator.set_device_index(rank)
        backend = simulator.BACKEND
    dist.init_process_group(backend, f"file://{STORE}", rank=rank, world_size=size)
    dist.barrier()  # A rank that ends early would cut off a peer that is still connecting.


def attempt(label, action):
    """Print what `action` returns, or the first line of its error."""
    try:
        print(f"{label}: {action()}")
    except Exception as error:
        print(f"{label}: {str(error).splitlines()[0]}")
