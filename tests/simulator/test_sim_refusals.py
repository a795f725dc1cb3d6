"""What CUDA refuses, the simulator refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fsdp_conformance import simulator

MIXED = "same device"
REFUSED = {
    "add-cpu": (lambda x: x + x.cpu(), MIXED),
    "add-other-index": (lambda x: x + x.to("sim:1"), MIXED),
    "scalar-of-other-index": (lambda x: x * x.sum().to("sim:1"), MIXED),
    "write-to-cpu-scalar": (lambda x: torch.tensor(1.0).add_(x.sum()), MIXED),
    "matmul": (lambda x: x @ x.cpu(), MIXED),
    "cpu-weights": (lambda x: nn.Linear(3, 3)(x), MIXED),
    "cpu-convolution": (lambda x: nn.Conv1d(3, 3, 1)(x), MIXED),
    "cat": (lambda x: torch.cat([x, x.cpu()]), MIXED),
    "stack-scalars": (lambda x: torch.stack([x.sum(), torch.tensor(1.0)]), MIXED),
    "cpu-out": (lambda x: torch.neg(x, out=x.cpu()), MIXED),
    "foreach": (lambda x: torch._foreach_add_([x], [x.cpu()]), MIXED),
    "embedding-with-cpu-indices": (lambda x: F.embedding(torch.tensor([0]), x), MIXED),
    "cpu-tensor-with-device-indices": (lambda x: x.cpu()[x > 0], MIXED),
    "cpu-storage": (lambda x: x.set_(x.cpu()), "different device"),
    "cpu-generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "device-generator": (lambda x: x.cpu().normal_(generator=torch.Generator("sim")), MIXED),
    "numpy": (lambda x: x.numpy(), "can't convert sim:0"),
    "pin": (lambda x: x.pin_memory(), "CPU tensors can be pinned"),
    "bad-index": (lambda x: x.to("sim:3"), "invalid device ordinal"),
    "bad-current-index": (lambda x: torch.sim.set_device(3), "invalid device ordinal"),
    "integer-product": (lambda x: x.long() @ x.long(), "not implemented for 'Long'"),
    "mixed-product": (lambda x: x.half() @ x, "same dtype"),
    "mixed-convolution": (lambda x: F.conv1d(x.half(), x[..., None]), "expected scalar type"),
    "mixed-layer-norm": (lambda x: F.layer_norm(x.half(), [3], x[0]), "expected scalar type"),
    "mixed-group-norm": (lambda x: F.group_norm(x.half(), 1, x[0]), "expected scalar type"),
    "narrow-batch-norm": (lambda x: nn.BatchNorm1d(3).to(x.half())(x), "expected scalar type"),
    "overlap": (lambda x: x[1:].add_(x[:-1]), "single memory location"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refusal(sim, name):
    action, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        action(torch.ones(3, 3, device=sim))


def test_a_second_backend_is_refused(sim, sim_library):
    with pytest.raises(
        RuntimeError, match="one PrivateUse1 backend, and this one already has 'sim'"
    ):
        simulator.install(sim_library, 2)


@pytest.mark.parametrize("count", [0, 65])
def test_an_impossible_device_count_is_refused(tmp_path, count):
    with pytest.raises(ValueError, match="device_count"):
        simulator.install(tmp_path, count)


def test_import_and_build_register_nothing(sim_library):
    assert not hasattr(torch, "sim")
    assert simulator.BACKEND not in torch.distributed.Backend.backend_list
