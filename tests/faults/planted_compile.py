"""Faults in FSDP2 that show only under `torch.compile`."""

from dataclasses import replace

import torch
from planted_fsdp2_gradients import before_reduction, caught
from planted_parallel import GRADIENTS, skip_the_last_wait
from torch._dynamo import eval_frame
from torch._functorch import partitioners
from torch._prims import rng_prims
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.utils.checkpoint import CheckpointPolicy

from fsdp_conformance.adapters.torch_fsdp2 import Fsdp2Adapter


def compiles():
    return bool(eval_frame.cached_backends)


@caught("compile.training", "plain-units", "wrong output after 1 step")
@caught("compile.shapes", "whole", "wrong output after 1 step")
def compiled_units_keep_their_first_weights(patch):
    """They are taken for constants of the graph."""

    @patch.after(FSDPParam, "to_unsharded")
    def _(param):
        if compiles():
            weight = param.unsharded_param.data
            weight.copy_(vars(param).setdefault("first", weight.clone()))


@caught("compile.checkpointed_units", "", GRADIENTS)
def compiled_gradients_are_not_divided(patch):
    """The division is lost in tracing."""

    @before_reduction(patch)
    def _(given):
        if compiles():
            given["gradient_divide_factor"] = 1.0


@caught("compile.training", "graph-break-units", "ran without being compiled")
def sharding_turns_the_compiler_off(patch):
    """A unit's forward runs as plain Python, without a word."""

    @patch.after(FSDPState, "init")
    def _(state, modules, *_, **__):
        for module in (each for each in modules if hasattr(each, "_orig_mod")):
            module.forward = module._orig_mod.forward


@caught("compile.dropout", "units", GRADIENTS)
def a_compiled_checkpoint_draws_again(patch):
    """Its random state is not put back for the recomputation."""
    operator, key = rng_prims.run_with_rng_state, torch._C.DispatchKey.BackendSelect
    kernels = operator.py_kernels | {key: lambda state, op, *args, **more: op(*args, **more)}
    patch.replace(operator, "py_kernels", kernels)
    patch.replace(operator, "_dispatch_cache", {})


@caught("compile.steady_state", "units", "more graphs were compiled")
def each_no_sync_fails_a_guard(patch):
    """A unit's parameters get another class whenever it ends."""
    kinds, ends = [type(f"Gathered{index}", (torch.nn.Parameter,), {}) for index in range(6)], []
    patch.after(FSDPModule, "set_requires_gradient_sync")(lambda _, sync: ends.append(sync))

    @patch.after(FSDPParam, "to_unsharded")
    def _(param):
        if compiles():
            param.unsharded_param.__class__ = kinds[sum(ends) % len(kinds)]


@caught("compile.training", "plain-whole", r"the layers \['0'\] ran without being compiled")
def only_the_units_are_compiled(patch):
    """Although the whole model was to be."""

    @patch.around(Fsdp2Adapter, "shard")
    def _(original, adapter, recipe):
        plan = recipe.options.compile and replace(recipe.options.compile, whole=False)
        return original(adapter, replace(recipe, options=replace(recipe.options, compile=plan)))


@caught("compile.memory_checkpointing", "units", "each layer of")
def compiled_checkpoints_keep_everything(patch):
    """What is marked to be recomputed is saved."""
    plain = partitioners.cleanup_recompute_tags

    def save_instead(joint, **more):
        for node in filter(partitioners.must_recompute, joint.graph.nodes):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        return plain(joint, **more)

    patch.replace(partitioners, "cleanup_recompute_tags", save_instead)


@caught("compile.memory_mixed_precision", "units", "each layer of")
@caught("compile.memory", "whole", "each layer of")
def graphs_keep_a_copy_of_the_weights(patch):
    """Until their backward."""

    @patch.after(FSDPParam, "to_unsharded")
    def _(param):
        if compiles():
            param.saved = (
                None if vars(param).get("saved") is not None else param.unsharded_param + 0
            )


@caught("compile.streams", "units", "stream race")
def the_step_does_not_wait_for_a_compiled_backward(patch):
    """Its last callback is lost in tracing."""
    skip_the_last_wait(patch, lambda _: compiles())


@caught("compile.state", "whole-units", "wrong state dict: .* is missing")
def names_keep_the_prefix_of_the_compiler(patch):
    """`_orig_mod` stays in the keys of the state dict."""

    @patch.around(helpers, "_get_fqns")
    def _(original, *args, **kwargs):
        return original(*args, **kwargs | {"skip_compiler_prefix": False})
