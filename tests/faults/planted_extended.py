"""Faults for the extended clauses, which `./dev extended` runs."""

import copy

import torch
from planted_call import in_fsdp2
from planted_compile import (
    compiled_units_keep_their_first_weights,
    graphs_keep_a_copy_of_the_weights,
)
from planted_module import unsaved_buffers_are_emptied
from planted_optim import checkpoints_leave_out_frozen_weights
from planted_scale import WRONG, drop_last_bucket
from planted_subclass import (
    change_inputs,
    only_the_first_inner_tensor_is_sent,
    subclasses_are_not_read_from_a_checkpoint,
    the_scale_of_the_first_gather_is_kept,
)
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


@in_fsdp2("compile.inductor", "plain-units", "wrong output after 1 step")
def inductor_folds_the_first_weights_in(patch):
    """They are taken for constants of the graph."""
    compiled_units_keep_their_first_weights(patch)


@in_fsdp2("compile.inductor", "plain-whole", "has none of its kernels")
def the_backend_is_ignored(patch):
    """A model is compiled with `aot_eager`, whatever was asked for."""
    plain = torch.compile

    def compile(model, backend):
        return plain(model, backend="aot_eager" if isinstance(model, torch.nn.Module) else backend)

    patch.replace(torch, "compile", compile)


@in_fsdp2("compile.inductor_memory", "units", "each layer of")
def inductor_keeps_a_copy_of_the_weights(patch):
    """Until their backward."""
    graphs_keep_a_copy_of_the_weights(patch)


@in_fsdp2("compile.inductor_streams", "units", "stream race")
def compiled_kernels_run_on_a_stream_of_their_own(patch):
    """Which waits for nothing. No other operator changes its stream."""
    operator = torch.ops.fsdp_sim.compiled_kernel
    launch = operator._op

    def elsewhere(reads, writes):
        with torch.Stream(writes[0].device):
            launch(reads, writes)

    patch.replace(operator, "_op", elsewhere)


@in_fsdp2("subclass.torchao", "float8", "wrong output after 1 step")
def float8_keeps_its_first_scale(patch):
    """Later codes are read with it."""
    the_scale_of_the_first_gather_is_kept(patch)


@in_fsdp2("subclass.torchao", "nf4", "wrong output after 0 steps")
def nf4_sends_only_its_scales(patch):
    """The codes arrive as zeros."""
    only_the_first_inner_tensor_is_sent(patch)


@in_fsdp2("subclass.torchao_uneven", "", "wrong output after 0 steps")
def uneven_float8_is_padded_in_front(patch):
    """So the ranks' sizes agree, and the last rows move."""

    def pad(param, sent):
        missing = param.padded_sharded_param_size.numel() - sent[0].numel()
        zeros = sent[0].new_zeros(missing)
        return [torch.cat([zeros, sent[0]]) if missing else sent[0]]

    change_inputs(patch, pad)


@in_fsdp2("subclass.torchao_checkpoint", "float8-sharded", "wrong state after loading")
def float8_weights_are_not_read_from_a_checkpoint(patch):
    """Only plain shards are."""
    subclasses_are_not_read_from_a_checkpoint(patch)


@in_fsdp2("subclass.bitsandbytes", "", "wrong output after 0 steps")
def frozen_floats_travel_in_bf16(patch):
    """To save traffic, whatever they hold."""

    def rounded(param, sent):
        return sent if param.sharded_param.requires_grad else [sent[0].bfloat16().float()]

    change_inputs(patch, rounded)
