"""subclass: the quantised weights of torchao and bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor, nn

from fsdp_conformance.harness import Capability, Effect, Level, Situation, World, clause, world_size
from fsdp_conformance.models.quantised import Quantised, initial_weight
from fsdp_conformance.suites._cases import cases
from fsdp_conformance.suites._pretrained import package
from fsdp_conformance.suites._quantised import APART, Form, resume, train
from fsdp_conformance.suites._saving import Checkpoint, each_checkpoint

extended = partial(clause, level=Level.OPTIONAL, since="0.2.2", extended=True)
WIDTH = 32


class Float8(Quantised):
    """Its weight is gathered in float8. Activations are not quantised, since a rounding would then
    change their codes."""

    def __init__(self, width: int, plain: bool) -> None:
        super().__init__()
        float8 = package("torchao.float8")
        layer = nn.Linear(width, width, bias=False)
        layer.weight = nn.Parameter(initial_weight(width))
        config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        converted = float8.convert_to_float8_training(layer, config=config)
        self.weight = nn.Parameter(converted.weight._tensor) if plain else converted.weight
        self._plain = plain
        self._settings = config.cast_config_weight.target_dtype, converted.linear_mm_config

    def decode(self, weight: Any) -> Any:
        if self._plain:
            cast = package("torchao.float8.float8_scaling_utils").hp_tensor_to_float8_dynamic
            weight = cast(weight.detach().float(), *self._settings)
        return weight._data.float() / weight._scale

    def weight_in(self, state: Mapping[str, Tensor]) -> Tensor:
        return getattr(state["weight"], "_tensor", state["weight"])


class NormalFloat(Quantised):
    def __init__(self, width: int, plain: bool) -> None:
        super().__init__()
        nf4 = package("torchao.quantization.quantize_.workflows.nf4.nf4_tensor")
        value = nf4.to_nf4(initial_weight(width), 16, 4)
        self.weight = nn.Parameter(self.decode(value) if plain else value, requires_grad=False)

    def decode(self, weight: Any) -> Any:
        return weight.get_original_weight() if hasattr(weight, "quantized_data") else weight

    def weight_in(self, state: Mapping[str, Tensor]) -> Any:
        return self.decode(state["weight"])


class FourBit(Quantised):
    """The layer of QLoRA, with its codes in floats so that they can be sharded."""

    def __init__(self, width: int, plain: bool) -> None:
        super().__init__()
        bits, wide = package("bitsandbytes"), torch.float32
        layer = bits.nn.Linear4bit(width, width, False, wide, False, "nf4", wide)
        layer.weight.data.copy_(initial_weight(width))
        layer = layer.to("cpu")  # Which quantises.
        self._unpack = partial(bits.functional.dequantize_4bit, quant_state=layer.quant_state)
        self.layer = None if plain else layer
        if plain:
            self.weight = nn.Parameter(self._unpack(layer.weight.data), requires_grad=False)

    def forward(self, x: Tensor) -> Any:
        return self.layer(x) if self.layer else super().forward(x)

    def weight_in(self, state: Mapping[str, Tensor]) -> Any:
        return self._unpack(state["layer.weight"])


FLOAT8 = Form(Float8, (Capability.TENSOR_SUBCLASSES,), width=WIDTH, on_device=True)
NF4 = Form(NormalFloat, (*FLOAT8.needs, Capability.PARTLY_FROZEN), width=WIDTH, on_device=True)
QLORA = Form(FourBit, (Capability.PACKED_WEIGHTS,), APART, 64, on_device=True)
"""Its rows are whole blocks, as the package's CPU kernel assumes."""


@pytest.fixture
def uncompiled() -> Iterator[None]:
    """Where bitsandbytes has no kernels of its own, it would compile some."""
    with torch.compiler.set_stance("force_eager"):
        yield


@extended("subclass.torchao", uses=[Capability.NO_SYNC])
@world_size(2)
@cases("form", float8=FLOAT8, nf4=NF4)
def test_torchao(fsdp_world: World, form: Form) -> None:
    """`subclass.training` must hold for torchao's weights: those that are gathered in float8, and
    frozen ones in NF4."""
    train(fsdp_world, form.trial(fsdp_world))


@extended("subclass.torchao_uneven", needs=FLOAT8.needs, uses=[Capability.NO_SYNC])
@world_size(3)
def test_uneven(fsdp_world: World) -> None:
    """A float8 weight whose rows do not divide among the ranks must train, or be refused."""
    with fsdp_world.may_refuse(Situation.UNEVEN_SUBCLASS):
        train(fsdp_world, FLOAT8.trial(fsdp_world))


@extended("subclass.torchao_checkpoint", effect=Effect.LOST_STATE)
@world_size(2)
@each_checkpoint
@cases("form", float8=FLOAT8, nf4=NF4)
def test_checkpoint(fsdp_world: World, tmp_path: Path, form: Form, checkpoint: Checkpoint) -> None:
    """`subclass.checkpoint` must hold for those weights too."""
    resume(fsdp_world, form, checkpoint, tmp_path)


@extended("subclass.bitsandbytes", needs=QLORA.needs, uses=[Capability.NO_SYNC])
@pytest.mark.usefixtures("uncompiled")
def test_bitsandbytes(fsdp_world: World) -> None:
    """`subclass.packed` must hold for the 4-bit layers of bitsandbytes, as QLoRA uses them."""
    train(fsdp_world, QLORA.trial(fsdp_world))
