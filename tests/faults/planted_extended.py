"""Faults for the extended clauses, which `./dev extended` runs."""

from planted_call import in_fsdp2
from planted_module import unsaved_buffers_are_emptied
from planted_scale import WRONG, drop_last_bucket


@in_fsdp2("scale.extremes", "huge", WRONG)
def the_last_bucket_of_128_mib_is_not_reduced(patch):
    """Only full ones are sent, in a unit that has one."""
    drop_last_bucket(patch, 2**25)


@in_fsdp2("train.transformers", "llama-stored", "wrong output after 0 steps")
@in_fsdp2("precision.transformers", "llama", "wrong")
@in_fsdp2("state.resume_transformers", "experts-sharded", "wrong output after 0 steps")
@in_fsdp2("call.transformers_generate", "lora-method", "wrong output after 0 steps")
def rotary_frequencies_are_lost(patch):
    """They are in no state dict."""
    unsaved_buffers_are_emptied(patch)
