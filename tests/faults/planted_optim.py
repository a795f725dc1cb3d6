"""Faults around the optimizer's step, and in fine-tuning."""

import torch
from planted_call import in_example, in_fsdp2
from planting import caught_by, modelled_on
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from fsdp_conformance.adapters.torch_like.state import State
from fsdp_conformance.harness import ShardedModule
from tinyfsdp import ShardedModel
from tinyfsdp.unit import Unit


@in_example("optim.elementwise", "nesterov", "wrong output after 1 step")
def the_optimizer_is_rebuilt_without_its_rarer_options(patch):
    """Nesterov's momentum becomes the plain one."""

    @patch.after(ShardedModule, "rebuild_optimizer")
    def _(sharded):
        sharded.optimizer.param_groups[0]["nesterov"] = False


@in_example("optim.implementations", "fused-plain", "wrong output after 1 step")
def a_fused_step_leaves_out_padded_shards(patch):
    """Its kernel is given only those of an even size."""

    @patch.before(ShardedModule, "step")
    def _(sharded):
        (group,) = sharded.optimizer.param_groups
        for weight in group["params"] if group.get("fused") else ():
            weight.grad = None if len(weight) % 2 else weight.grad


@in_example("optim.whole_tensors", "muon", "wrong state after 1 step")
def an_optimizer_that_refuses_is_replaced(patch):
    """AdamW takes its place, and nothing says so."""

    @patch.around(ShardedModule, "rebuild_optimizer")
    def _(original, sharded):
        try:
            original(sharded)
        except ValueError:
            sharded._optimizer = torch.optim.AdamW(sharded.module.parameters())


@in_example("optim.schedules", "plain", "wrong output after 2 steps")
def only_the_rate_follows_the_scheduler(patch):
    """The momentum stays what it was when the optimizer was built."""

    @patch.before(ShardedModule, "step")
    def _(sharded):
        sharded.optimizer.param_groups[0]["momentum"] = sharded.optimizer.defaults.get("momentum")


@in_fsdp2("optim.resume", "nadam-sharded", "wrong optimizer state after loading: mu_product")
def only_the_step_count_is_loaded_among_the_numbers(patch):
    """NAdam's product of momenta starts anew."""

    @patch.after(helpers, "_load_optim_state_dict")
    def _(model, optimizers, *args):
        for state in optimizers[0].state.values():
            state.get("mu_product", torch.ones(())).fill_(1)


@in_example("optim.gradient_edits", "replaced-plain", "wrong state after 1 step")
def the_step_uses_the_tensors_of_the_reduction(patch):
    """A gradient that is assigned afterwards is passed over."""

    @patch.after(Unit, "reduce")
    def _(unit, shards, grads):
        for shard in shards:
            shard.reduced = shard.grad

    @patch.before(ShardedModule, "step")
    def _(sharded):
        for shard in sharded.module.parameters():
            shard.grad = shard.reduced


@in_fsdp2("optim.step_in_backward", "offload", "wrong output after 1 step")
def offloaded_gradients_run_no_hooks(patch):
    """So an optimizer in backward never steps."""
    call = "hook(fsdp_param.sharded_param)"
    patch.rewrite(_fsdp_collectives.foreach_reduce, call, f"fsdp_param.offload_to_cpu or {call}")


@in_fsdp2("optim.gradient_divisor", "by-eight-fp16-flat", "exactly 4×")
def fp16_reductions_ignore_the_divisor(patch):
    """They take the path that splits the number of ranks in two factors."""

    @patch.around(_fsdp_collectives, "_get_gradient_divide_factors")
    def _(original, shards, replicas, dtype, device, factor, sums):
        return original(
            shards, replicas, dtype, device, None if dtype == torch.half else factor, sums
        )


@in_example("clip.any_order", "three", "wrong gradient norm")
def the_root_of_the_norm_is_at_most_the_second(patch):
    """Orders above two are not thought of."""
    patch.rewrite(ShardedModel.clip_grad_norm, "1 / norm_type", "1 / min(norm_type, 2)")


@in_fsdp2("clip.plain_functions", "l2-foreach", "wrong gradients after 0 steps")
@in_fsdp2("clip.error_if_nonfinite", "", "DID NOT RAISE")
def torchs_clipping_sees_only_the_shards(patch):
    """Each rank takes the norm of its own."""
    whole = clip_grad._get_total_norm

    def local(grads, *args):
        return whole([g.to_local() if isinstance(g, DTensor) else g for g in grads], *args)

    patch.replace(clip_grad, "_get_total_norm", local)


@in_fsdp2("finetune.lora", "blocks-fp32-stored-resident", "wrong gradients after 0 steps: blocks.0")
def the_end_of_backward_passes_over_partly_frozen_units(patch):
    """The first one has no input with a gradient, so nothing else reduces it."""
    trainable = "all(p.sharded_param.requires_grad for p in fsdp_param_group.fsdp_params)"
    call = "fsdp_param_group.post_backward()"
    patch.rewrite(FSDPState._root_post_backward_final_callback, call, f"{trainable} and {call}")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/8072")
@in_fsdp2("finetune.mixed_dtypes", "low-first", "wrong output after 0 steps")
def a_unit_is_gathered_in_its_first_dtype(patch):
    """Behind a frozen bf16 weight, fp32 ones are rounded."""

    @patch.after(FSDPParamGroup, "_init_mp_dtypes")
    def _(group):
        first = group.fsdp_params[0].orig_dtype
        for each in (each for each in group.fsdp_params if each.orig_dtype != first):
            each.param_dtype = each.param_dtype or first


@in_fsdp2("finetune.low_base", "blocks-plain", "wrong state after 1 step: blocks.0.query.update")
def a_unit_is_stored_in_its_first_dtype(patch):
    """LoRA's updates lose their fp32 masters."""

    @patch.before(FSDPParamGroup, "__init__")
    def _(group, parameters, *args):
        for each in parameters:
            each.data = each.data.to(parameters[0].dtype)


@in_fsdp2("finetune.from_meta", "blocks-plain", "wrong gradients after 0 steps")
def meta_parameters_all_become_trainable(patch):
    """The flag is not carried over from the meta device."""
    flag = "requires_grad=param.requires_grad"
    patch.rewrite(FSDPParam._init_sharded_param, flag, f"{flag} or param.is_meta")


@in_fsdp2("finetune.resume", "blocks-sharded", "wrong state after loading")
def checkpoints_leave_out_frozen_weights(patch):
    """They are taken to be known."""

    @patch.around(helpers, "_verify_options")
    def _(original, *args, **kwargs):
        info = original(*args, **kwargs)
        info.ignore_frozen_params, info.strict = True, False
        return info


@modelled_on("https://github.com/pytorch/pytorch/issues/192202")
@caught_by("finetune.resume_after_freezing", "whole", "wrong optimizer state after loading")
def frozen_units_load_no_optimizer_state(patch):
    """They are taken never to be trained again."""

    @patch.after(State, "load_optimizer_state")
    def _(sharded, state):
        for weight in (each for each in sharded.optimized.values() if not each.requires_grad):
            sharded.optimizer.state.pop(weight, None)


@in_fsdp2("finetune.updates_alone", "blocks", "should not be there")
def the_trainable_state_has_the_frozen_weights(patch):
    """The option is dropped on its way."""

    @patch.around(helpers, "_verify_options")
    def _(original, *args, **kwargs):
        info = original(*args, **kwargs)
        info.ignore_frozen_params = False
        return info


@in_example("finetune.merge", "blocks", "wrong output after 1 step")
def merged_weights_are_not_written_back(patch):
    """A summon keeps only the edits of trainable parameters in a unit that has some."""
    others = "any(each.requires_grad for each in unit.shards)"
    kept = f"if writeback and (shard.requires_grad or not {others}):"
    patch.rewrite(ShardedModel.summon, "if writeback:", kept)


@in_fsdp2("finetune.second_model", "teacher-plain", "wrong gradients after 0 steps")
def only_the_model_that_ran_last_is_reduced(patch):
    """The current root is kept in a global."""
    current = []

    @patch.after(FSDPState, "_root_pre_forward")
    def _(state, *args):
        current[:] = [state._comm_ctx]

    @patch.before(FSDPParamGroup, "post_backward")
    def _(group, *args):
        group.reduce_grads = group.comm_ctx is current[0]
