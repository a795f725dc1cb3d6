"""Checks of devices, NCCL and the compiler."""

from __future__ import annotations

import platform
import shlex
import shutil
from collections.abc import Iterator

import torch

from fsdp_conformance.harness.cli.doctor.checks import Check
from fsdp_conformance.harness.devices import sim
from fsdp_conformance.harness.protocol.target import SHARE
from fsdp_conformance.harness.worker.choosing import Machine


def examine(machine: Machine, ranks: int) -> Iterator[Check]:
    yield Check("ok", "torch", f"{torch.__version__} on Python {platform.python_version()}")
    yield _devices(machine, ranks)
    if "nccl" in machine.backends:
        yield Check("ok", "NCCL", "this build of torch has it")
    elif machine.accelerator == "cuda":
        fix = "install a Linux CUDA build of torch; --fsdp-backend=gloo runs only some cases"
        yield Check("note", "NCCL", "this build of torch lacks it", fix)
    else:
        yield Check("note", "NCCL", "this build of torch lacks it; only GPUs need it")
    try:
        yield Check("ok", "compiler", f"{shlex.join(sim.find_compiler())}, for the simulator")
    except sim.BuildError as error:
        yield Check("note", "compiler", "the simulator cannot be built", str(error))


def _devices(machine: Machine, ranks: int) -> Check:
    count = len(machine.inventory.names)
    found = f"{count} × {machine.inventory.model} ({machine.accelerator})"
    if count >= max(ranks, 4):
        return Check("ok", "devices", found)
    share = f"let ranks share: {SHARE}" * machine.can_share
    if count >= ranks:
        return Check("note", "devices", f"{found}; cases of four ranks need four", share)
    if count:
        fix = ", or ".join(filter(None, ["check which devices are visible", share]))
        return Check("note", "devices", f"{found}, and {ranks} ranks need one each", fix)
    fix = ""
    if shutil.which("nvidia-smi") and not torch.version.cuda:
        fix = "this machine has NVIDIA's driver: install a CUDA build of torch"
    elif torch.version.cuda:
        fix = "if this machine has GPUs, check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Check("note", "devices", "torch finds no accelerator", fix)
