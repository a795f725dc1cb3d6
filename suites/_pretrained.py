"""Tiny models of the transformers library, with random weights. Nothing is downloaded."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor, nn

from fsdp_conformance.harness import NotRun

WORDS = 29
_DECODER: dict[str, Any] = {
    "vocab_size": WORDS,
    "hidden_size": 12,
    "intermediate_size": 9,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "rms_norm_eps": 0.01,
    "eos_token_id": None,
    "pad_token_id": None,
}


def package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise NotRun(f"the case needs {error.name}: install fsdp-conformance[extended]") from None


def _batch(with_targets: bool) -> Callable[[Generator], tuple[Tensor, ...]]:
    def draw(generator: Generator) -> tuple[Tensor, ...]:
        words, targets = torch.randint(1, WORDS, (2, 3, 5), generator=generator)
        return (words, torch.ones_like(words), *[targets] * with_targets)

    return draw


@dataclass(frozen=True)
class Family:
    construct: Callable[[], Any]
    units: tuple[str, ...]

    def build(self) -> nn.Module:
        """With `batch`, and with weights that are all random and of the size of its activations."""
        model = self.construct()
        for weight in model.parameters():
            spread = weight.shape[-1] ** -0.5
            nn.init.uniform_(weight, *((-spread, spread) if weight.dim() > 1 else (0.75, 1.25)))
        vars(model)["batch"] = _batch(model.config.is_encoder_decoder)
        trainable: nn.Module = model.train()
        return trainable


def _llama() -> Any:
    library = package("transformers")
    return library.LlamaForCausalLM(library.LlamaConfig(**_DECODER, tie_word_embeddings=True))


def _t5() -> Any:
    library = package("transformers")
    sizes = {"vocab_size": WORDS, "d_model": 12, "d_kv": 4, "d_ff": 9, "num_layers": 2}
    config = library.T5Config(
        **sizes,
        num_heads=2,
        dropout_rate=0.0,
        feed_forward_proj="gated-gelu",
        decoder_start_token_id=0,
        eos_token_id=None,
    )
    return library.T5ForConditionalGeneration(config)


def _experts() -> Any:
    library = package("transformers")
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = library.Qwen3MoeConfig(**_DECODER, **experts, experts_implementation="eager")
    return library.Qwen3MoeForCausalLM(config)


def _lora() -> Any:
    peft = package("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=3, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(_llama(), config)


def _layers(*stacks: str) -> tuple[str, ...]:
    return tuple(f"{stack}.{index}" for stack in stacks for index in range(2))


LORA = Family(_lora, _layers("base_model.model.model.layers"))
FAMILIES = {
    "llama": Family(_llama, _layers("model.layers")),
    "t5": Family(_t5, _layers("encoder.block", "decoder.block")),
    "experts": Family(_experts, _layers("model.layers")),
    "lora": LORA,
}
