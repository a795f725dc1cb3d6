"""`prepare` leaves early optimizer state behind, and moves a rate that is a tensor.

Shows on 2 ranks: Adagrad on FSDP1: The size of tensor a
Shows on 2 ranks: Adagrad on FSDP2 has state of other tensors: 4
Shows on 2 ranks: Adagrad with its state cleared, on FSDP1: None
Shows on 2 ranks: a tensor as the rate, offloaded on FSDP1: Expected all tensors to be on the same
Shows on 2 ranks: a tensor as the rate, offloaded on FSDP2: Expected all tensors to be on the same
"""

import torch
from _ranks import attempt
from _setup import start, step, two_layers


def prepared(version, build, **settings):
    accelerator, model = start(version, **settings), two_layers()
    return accelerator, *accelerator.prepare(model, build(model.parameters()))


def cleared(weights):
    (optimizer := torch.optim.Adagrad(weights)).state.clear()
    return optimizer


def with_tensor_rate(weights):
    return torch.optim.AdamW(weights, lr=torch.tensor(0.1), foreach=False)


attempt("Adagrad on FSDP1", lambda: step(*prepared(1, torch.optim.Adagrad)))
attempt("Adagrad with its state cleared, on FSDP1", lambda: step(*prepared(1, cleared)))
_, model, optimizer = prepared(2, torch.optim.Adagrad)
others = {*map(id, optimizer.state)} - {*map(id, model.parameters())}
print(f"Adagrad on FSDP2 has state of other tensors: {len(others)}")
for version in (1, 2):
    parts = prepared(version, with_tensor_rate, cpu_offload=True)
    attempt(f"a tensor as the rate, offloaded on FSDP{version}", lambda parts=parts: step(*parts))
