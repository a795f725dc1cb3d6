"""A factory for `fsdp-conformance explain`. It needs the `hf` extra, and downloads the model."""

import torch
from transformers import AutoModelForCausalLM


def build():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(model.config.vocab_size, (1, 64))
    return model, {"input_ids": tokens, "labels": tokens, "use_cache": False}
