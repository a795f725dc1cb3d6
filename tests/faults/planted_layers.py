"""Faults in accelerate and Lightning. Each imports its library, which other runs do without."""

from functools import partial
from importlib import import_module

import torch
from planting import caught_by, on_last_rank
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers

in_accelerate = partial(caught_by, impl="accelerate")
in_fabric = partial(caught_by, impl="lightning")


def accelerator():
    return import_module("accelerate").Accelerator


def fsdp_utils():
    return import_module("accelerate.utils.fsdp_utils")


def fabric_precision():
    return import_module("lightning.fabric.plugins").FSDPPrecision


@in_accelerate("wrap.unmatched_class", "", "no error and no warning")
def absent_classes_are_passed_over(patch):
    """A class that the model lacks is dropped from the policy."""

    @patch.before(
        import_module("accelerate").FullyShardedDataParallelPlugin, "set_auto_wrap_policy"
    )
    def _(plugin, model):
        present = {type(each).__name__ for each in model.modules()}
        names = plugin.transformer_cls_names_to_wrap or ()
        plugin.transformer_cls_names_to_wrap = [name for name in names if name in present]


@in_accelerate("init.from_rank0", "nested-fp32-resident", "wrong initial state.*gain")
def saved_buffers_are_not_sent(patch):
    """When rank 0 has loaded the model, the last rank gets its parameters alone."""

    @patch.after(fsdp_utils(), "fsdp2_load_full_state_dict")
    def _(accelerator, model, *args, **kwargs):
        for name, buffer in model.named_buffers() if on_last_rank() else ():
            if name.endswith("gain"):
                buffer.fill_(1)


@in_accelerate("init.from_rank0", "fp16", "wrong initial state")
def weights_are_sent_in_the_compute_dtype(patch):
    """Under mixed precision, rank 0's weights are rounded on their way."""

    @patch.before(fsdp_utils(), "fsdp2_load_full_state_dict")
    def _(accelerator, model, state, *args, **kwargs):
        if accelerator.mixed_precision == "fp16" and not accelerator.process_index:
            state.update({k: v.half().float() for k, v in state.items() if k.endswith("weight")})


@in_accelerate("memory.from_rank0", "", "on the host: each layer")
def every_rank_builds_the_whole_model(patch):
    """A model on the meta device is given memory on the host before it is sharded."""

    @patch.before(fsdp_utils(), "fsdp2_prepare_model")
    def _(accelerator, model):
        if accelerator.state.fsdp_plugin.cpu_ram_efficient_loading and accelerator.process_index:
            model.to_empty(device="cpu")


@in_accelerate("memory.own_checkpointing", "", "each layer of")
def checkpointing_is_not_applied(patch):
    """The setting is accepted, and nothing is computed again."""
    patch.around(fsdp_utils(), "fsdp2_apply_ac")(lambda original, accelerator, model: model)


@in_accelerate("state.whole_checkpoint_alone", "bf16", "wrong saved state")
def whole_checkpoints_hold_the_compute_copy(patch):
    """Under mixed precision, a whole checkpoint has the weights rounded."""

    @patch.around(fsdp_utils(), "_get_model_state_dict")
    def _(original, *args, **kwargs):
        state = original(*args, **kwargs)
        return {k: v.bfloat16().float() if k.endswith("weight") else v for k, v in state.items()}


@in_accelerate("state.whole_checkpoint", "plain", "wrong optimizer state after loading")
@in_accelerate("loop.resume", "sharded-plain", "resuming differs")
def the_optimizer_is_not_loaded(patch):
    patch.skip(fsdp_utils(), "load_fsdp_optimizer")


@in_accelerate("loop.accumulation", "plain", "wrong state after 2 steps")
def accumulated_losses_are_summed(patch):
    """The loss is not divided by the number of batches in a step."""

    @patch.around(accelerator(), "backward")
    def _(original, self, loss):
        original(self, loss * self.gradient_accumulation_steps)


@in_accelerate("loop.clipping", "value-accumulated-scaled", "wrong state")
def scaled_gradients_are_clipped(patch):
    patch.skip(accelerator(), "unscale_gradients")


@in_accelerate("loop.clipping", "norm-single-plain", "wrong state")
def each_rank_clips_by_its_own_norm(patch):
    @patch.around(accelerator(), "clip_grad_norm_")
    def _(original, self, weights, limit, norm_type=2):
        shards = [weight.grad.to_local() for weight in weights]
        norm = torch.nn.utils.get_total_norm(shards, norm_type)
        torch._foreach_mul_(shards, min(1, limit / float(norm)))
        return norm


@in_accelerate("loop.weights", "full-fp32-resident-sgd", "wrong state after 3 steps")
def the_wrapper_keeps_the_gradients(patch):
    """`zero_grad` does nothing."""
    patch.skip(import_module("accelerate.optimizer").AcceleratedOptimizer, "zero_grad")


@in_accelerate("loop.master_weights", "bf16", "wrong state after 2 steps")
def masters_follow_the_compute_copy(patch):
    """After a step under bf16, the fp32 weights are rounded."""

    @patch.after(import_module("accelerate.optimizer").AcceleratedOptimizer, "step")
    def _(optimizer):
        if optimizer.accelerator_state.mixed_precision == "bf16":
            for weight in optimizer.param_groups[0]["params"]:
                weight.detach().copy_(weight.detach().bfloat16())


@in_accelerate("loop.memory", "plain", "the peak of a step: each layer")
def units_stay_gathered(patch):
    """`reshard_after_forward` is not passed on."""

    @patch.before(fsdp_utils(), "fsdp2_prepare_model")
    def _(accelerator, model):
        accelerator.state.fsdp_plugin.reshard_after_forward = False


@in_fabric("precision.true_low", "resident", "must have torch.bfloat16")
@in_fabric("memory.true_precision", "", "after the step: each layer")
@in_fabric("loop.true_precision", "", "is torch.float32, not torch.bfloat16")
@in_fabric("loop.memory", "true-bf16", "after the step: each layer")
def true_precision_is_only_mixed(patch):
    """The model is left in fp32, and only computes in bf16."""
    patch.around(fabric_precision(), "convert_module")(lambda original, self, module: module)


@in_fabric("train.own_checkpointing_dropout", "", "wrong dropout mask")
def recomputation_draws_again(patch):
    forgetful = partial(wrappers.checkpoint_wrapper, preserve_rng_state=False)
    patch.replace(wrappers, "checkpoint_wrapper", forgetful)


@in_fabric("train.own_checkpointing", "listed-full-fp32", "wrong (input )?gradient")
def recomputation_runs_in_low_precision(patch):
    """Backward computes a unit again from a rounded input."""

    @patch.around(wrappers.CheckpointWrapper, "forward")
    def _(original, self, x):
        def rounded_when_repeated(x):
            again = torch._C._current_graph_task_id() != -1
            return self._checkpoint_wrapped_module(x + again * (x.bfloat16() - x).detach())

        return self.checkpoint_fn(rounded_when_repeated, x)
