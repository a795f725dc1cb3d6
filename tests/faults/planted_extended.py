"""Faults for the extended clauses, which `./dev extended` runs."""

import copy

import torch
from planted_call import in_fsdp2
from planted_module import unsaved_buffers_are_emptied
from planted_optim import checkpoints_leave_out_frozen_weights
from planted_scale import WRONG, drop_last_bucket
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState


@in_fsdp2("scale.extremes", "huge", WRONG)
def the_last_bucket_of_128_mib_is_not_reduced(patch):
    """Only full ones are sent, in a unit that has one."""
    drop_last_bucket(patch, 2**25)


@in_fsdp2("train.transformers", "llama-stored", "wrong output after 0 steps")
@in_fsdp2("precision.transformers", "llama", "wrong")
def rotary_frequencies_are_lost(patch):
    """They are in no state dict."""
    unsaved_buffers_are_emptied(patch)


@in_fsdp2("state.resume_transformers", "lora-sharded", "wrong state after loading")
def the_base_of_lora_is_in_no_checkpoint(patch):
    """Frozen weights are taken to be known."""
    checkpoints_leave_out_frozen_weights(patch)


@in_fsdp2("call.transformers_generate", "llama-method", "wrong output after 1 step")
def layers_get_a_copy_of_the_cache(patch):
    """So each word is generated as if it were the first."""

    @patch.around(FSDPState, "_pre_forward")
    def _(original, state, module, args, kwargs):
        if not (state._is_root or torch.is_grad_enabled()):
            caches = {name: v for name, v in kwargs.items() if hasattr(v, "get_seq_length")}
            kwargs = kwargs | copy.deepcopy(caches)
        return original(state, module, args, kwargs)
