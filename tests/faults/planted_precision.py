"""Faults in mixed precision."""

import dataclasses

import torch
from planting import caught_by, modelled_on, on_last_rank
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._flat_param import FlatParamHandle


def change_policy(patch, change):
    @patch.around(FSDP, "__init__")
    def _(original, unit, module, mixed_precision=None, **arguments):
        policy = mixed_precision and dataclasses.replace(mixed_precision, **change(mixed_precision))
        original(unit, module, mixed_precision=policy, **arguments)


@caught_by("precision.forward_dtypes", "param-bf16-reduce-none-buffer-none", "the buffer in forw")
def buffers_follow_the_parameters(patch):
    """Buffers are cast although no buffer dtype is given."""
    change_policy(patch, lambda policy: {"buffer_dtype": policy.buffer_dtype or policy.param_dtype})


@caught_by("precision.forward_dtypes", "param-bf16-reduce-fp32", "wrong parameters in forward")
def one_element_is_rounded_wrongly(patch):
    """The last rank's first low-precision element is off by a unit in the last place."""

    @patch.after(FlatParamHandle, "_use_low_precision_shard")
    def _(handle):
        if on_last_rank():
            handle.flat_param._mp_shard[0] *= 1 + 2**-7


@caught_by("precision.wire_dtypes", "param-fp16-reduce-fp32", "must be reduced in torch.float32")
def reduce_dtype_is_dropped(patch):
    """Gradients are always reduced in the parameters' dtype."""
    change_policy(patch, lambda policy: {"reduce_dtype": None})


@caught_by("precision.exact_gradients", "param-bf16-reduce-bf16", "wrong gradients.*1 of 35")
def one_gradient_element_is_off(patch):
    """One element of the last rank's gradient shards is off by a thousandth."""

    @patch.before(_runtime_utils, "_post_reduce_grad_callback")
    def _(state, handle, grad):
        if on_last_rank():
            grad[0] *= 1.001


@caught_by("precision.exact_gradients", "param-bf16-reduce-fp32", "wrong gradients")
def reduced_gradients_are_rounded(patch):
    """The fp32 sum passes through the parameters' dtype."""

    @patch.before(_runtime_utils, "_post_reduce_grad_callback")
    def _(state, handle, grad):
        grad.copy_(grad.to(handle._fwd_bwd_param_dtype))


@caught_by("precision.master_weights", "fp16-resident", "the masters lost precision")
def masters_are_rounded(patch):
    """Each backward rounds one master element of each unit to the low precision."""

    @patch.after(_runtime_utils, "_post_backward_final_callback")
    def _(state, module):
        for handle in state._all_handles:
            first = handle.flat_param.data[0]
            first.copy_(first.to(handle._fwd_bwd_param_dtype))


@caught_by("precision.casts_inputs", "bf16-keyword", "forward got inputs of")
def integer_inputs_are_narrowed(patch):
    """Integer inputs are narrowed along with the floating-point ones."""

    @patch.around(_runtime_utils, "_root_cast_forward_input")
    def _(original, *arguments):
        args, kwargs = original(*arguments)
        if more := kwargs.get("more"):
            more["columns"] = more["columns"].int()
        return args, kwargs


@caught_by("precision.resnet50", "", "batch norms are no units of their own")
def sync_batch_norm_is_not_exempt(patch):
    """Only `BatchNorm2d` keeps its precision."""
    change_policy(patch, lambda policy: {"_module_classes_to_ignore": (nn.BatchNorm2d,)})


@caught_by("precision.batch_norm_training", "fp16-local", r"must have torch\.float32")
def batch_norm_is_not_exempt(patch):
    """Batch norms compute in the low precision."""
    change_policy(patch, lambda policy: {"_module_classes_to_ignore": ()})


@caught_by("precision.running_statistics", "fp16-synced", "wrong running statistics.*running_var")
def running_variance_is_rounded(patch):
    """On the last rank, running variances keep their dtype but pass through fp16."""

    @patch.after(_runtime_utils, "_post_backward_final_callback")
    def _(state, module):
        for name, buffer in module.named_buffers():
            if name.endswith("running_var") and on_last_rank():
                buffer.copy_(buffer.to(torch.float16))


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/2071")
@caught_by("precision.wire_dtypes", "param-bf16-reduce-none", "must be reduced in torch.bfloat16")
def low_precision_always_travels_as_fp16(patch):
    """Without a dtype for the reduction, bf16 gradients are reduced in fp16."""
    change_policy(patch, lambda policy: {"reduce_dtype": policy.reduce_dtype or torch.float16})


@modelled_on("https://github.com/pytorch/pytorch/pull/90921")
@caught_by("precision.casts_inputs", "bf16-positional", "wrong input gradient")
def the_cast_cuts_inputs_from_the_graph(patch):
    """The root casts its inputs without gradients, so nothing before the model trains."""

    @patch.around(_runtime_utils, "_root_cast_forward_input")
    def _(original, *arguments):
        with torch.no_grad():
            return original(*arguments)


@modelled_on("https://github.com/Lightning-AI/pytorch-lightning/pull/21586")
@caught_by("precision.master_weights", "bf16-resident", "wrong state after 0 steps")
def masters_start_out_rounded(patch):
    """The weights pass through the low precision on their way into the shards."""

    @patch.after(FlatParamHandle, "shard")
    def _(handle):
        handle.flat_param.data.copy_(handle.flat_param.data.to(handle._fwd_bwd_param_dtype))


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/6336")
@caught_by("precision.training", "bf16-same-full-resident-sgd", "wrong output after 1 step")
def low_precision_weights_are_never_refreshed(patch):
    """The masters train, and forward goes on with the copy that it made first."""
    first = {}

    @patch.after(FlatParamHandle, "_use_low_precision_shard")
    def _(handle):
        shard = handle.flat_param._mp_shard
        shard.copy_(first.setdefault(handle, shard.clone()))
