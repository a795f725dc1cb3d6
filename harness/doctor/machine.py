"""Findings about devices, NCCL and the compiler."""

from __future__ import annotations

import platform
import shlex
import shutil
from collections.abc import Iterator

import torch

from fsdp_conformance.harness import devices
from fsdp_conformance.harness.doctor.findings import Finding
from fsdp_conformance.harness.target import SHARE, Machine, TargetError


def examine(machine: Machine, ranks: int) -> Iterator[Finding]:
    yield Finding("ok", "torch", f"{torch.__version__} on Python {platform.python_version()}")
    yield _devices(machine, ranks)
    if "nccl" in machine.backends:
        yield Finding("ok", "NCCL", "this build of torch has it")
    elif machine.accelerator == "cuda":
        fix = "install a Linux CUDA build of torch; --fsdp-backend=gloo runs only some cases"
        yield Finding("note", "NCCL", "this build of torch lacks it", fix)
    else:
        yield Finding("note", "NCCL", "this build of torch lacks it; only GPUs need it")
    try:
        yield Finding("ok", "compiler", f"{shlex.join(devices.find_compiler())}, for the simulator")
    except TargetError as error:
        yield Finding("note", "compiler", "the simulator cannot be built", str(error))


def _devices(machine: Machine, ranks: int) -> Finding:
    count = len(machine.devices)
    found = f"{count} × {machine.model} ({machine.accelerator})"
    if count >= max(ranks, 4):
        return Finding("ok", "devices", found)
    share = f"let ranks share: {SHARE}" * machine.can_share
    if count >= ranks:
        return Finding("note", "devices", f"{found}; cases of four ranks need four", share)
    if count:
        fix = ", or ".join(filter(None, ["check which devices are visible", share]))
        return Finding("note", "devices", f"{found}, and {ranks} ranks need one each", fix)
    fix = ""
    if shutil.which("nvidia-smi") and not torch.version.cuda:
        fix = "this machine has NVIDIA's driver: install a CUDA build of torch"
    elif torch.version.cuda:
        fix = "if this machine has GPUs, check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
    return Finding("note", "devices", "torch finds no accelerator", fix)
