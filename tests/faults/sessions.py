"""The pytest sessions in which planted faults meet the suite."""

import os
from pathlib import Path

from fsdp_conformance.harness.adapter.loading import load_adapter
from support import SUITE, run_pytest

HERE = Path(__file__).resolve().parent
CLASSES = {
    "torch": "faulty_torch.py:FaultyTorch",
    "torch-orig-params": "faulty_torch.py:FaultyOrigParams",
    "torch-fsdp2": "faulty_torch.py:FaultyFsdp2",
    "tinyfsdp": "faulty_torch.py:FaultyTiny",
    "accelerate": "faulty_accelerate.py:FaultyAccelerate",
    "lightning": "faulty_lightning.py:FaultyFabric",
}


def _run(directory, impl, *args, **env):
    path = os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    adapter = f"--fsdp-impl={HERE / CLASSES[impl]}"
    env |= {"PYTHONPATH": path, "FSDP_FAULT_IMPL": impl}
    return run_pytest(directory, *args, adapter, "--fsdp-device=sim", "--fsdp-no-confirm", env=env)


def run_aimed(directory, impl):
    """Each fault of an implementation meets the cases that it aims at."""
    return _run(directory, impl, *SUITE, "-p", "fault_plugin", "--fsdp-extended")


def aimed_case(run, aim):
    found = [
        case
        for name, case in run.cases.items()
        if case["clause"] == aim.clause and f"@{aim.fault}@" in name
    ]
    assert len(found) == 1, f"{aim.fault} met {len(found)} cases of {aim.clause} with {aim.case!r}"
    return found[0]


def run_unchecked(directory, impl):
    """Each fault of an implementation meets plain training."""
    return _run(directory, impl, str(HERE / "unchecked_training.py"), "-p", "no:cacheprovider")


def run_with(directory, impl, fault, *args):
    """One fault meets the whole suite, or the part that `args` choose."""
    known = f"--fsdp-expect={load_adapter(impl).deviations}"
    return _run(directory, impl, *SUITE, known, *args, FSDP_FAULT=fault)
