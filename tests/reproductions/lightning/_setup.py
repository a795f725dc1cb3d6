"""Fabric on `sim`, for ranks that are running already."""

import os

import torch
from _ranks import join, rank, size

join("sim", as_cuda=True)
os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}

from lightning.fabric import Fabric  # noqa: E402
from lightning.fabric.accelerators import CUDAAccelerator  # noqa: E402
from lightning.fabric.plugins.environments import TorchElasticEnvironment  # noqa: E402
from lightning.fabric.strategies import FSDPStrategy  # noqa: E402

CUDAAccelerator.setup_device = lambda *_: None
torch.manual_seed(0)


def start(precision="32-true", **settings):
    strategy = FSDPStrategy(cluster_environment=TorchElasticEnvironment(), **settings)
    fabric = Fabric(accelerator="cuda", devices=size, strategy=strategy, precision=precision)
    fabric.launch()
    return fabric


def trainable(fabric, kind):
    model = fabric.setup_module(torch.nn.Linear(8, 8))
    return {"model": model, "optimizer": fabric.setup_optimizers(kind(model.parameters(), lr=0.1))}


def step(fabric, model, optimizer):
    fabric.backward(model(torch.ones(2, 8, device=fabric.device)).sum())
    optimizer.step()
    optimizer.zero_grad()
