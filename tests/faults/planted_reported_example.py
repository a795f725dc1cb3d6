"""Faults in the example that other sharding libraries have had."""

from functools import partial

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on

from tinyfsdp import ShardedModel, calls, layout
from tinyfsdp.unit import Unit

caught = partial(caught_by, impl="tinyfsdp")
WRONG = "wrong gradients after 0 steps"


@modelled_on("https://github.com/facebookresearch/fairscale/pull/565")
@caught("precision.large_mean", "full", "wrong mean of large gradients.*inf")
def fp16_gradients_are_summed_before_any_division(patch):
    """The sum over the ranks overflows, although the mean would fit."""
    patch.rewrite(layout.average, "table.dtype == torch.float16", "False")


@modelled_on("https://github.com/allenai/open-instruct/pull/1498")
@caught("accumulate.sums", "sgd-nested", WRONG)
def every_backward_starts_a_new_sum(patch):
    """Each backward counts as the end of an accumulation, so only the last reaches the step."""

    @patch.before(Unit, "reduce")
    def _(unit, shards, grads):
        task = torch._C._current_graph_task_id()
        if getattr(unit, "task", task) != task:
            for shard in shards:
                shard.grad = None
        unit.task = task


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/545")
@caught("accumulate.changing_parameters", "synced-fp32-more", WRONG)
def parameter_that_joins_in_a_later_pass_gets_nothing(patch):
    """The first pass of an accumulation settles which of a unit's parameters have a gradient."""

    @patch.around(Unit, "reduce")
    def _(original, unit, shards, grads):
        idle = [shard for shard in shards if shard.grad is None]
        original(unit, shards, grads)
        for shard in idle if len(idle) < len(shards) else ():
            shard.grad = None


@modelled_on("https://github.com/hpcaitech/ColossalAI/issues/247")
@caught("accumulate.sums", "sgd-nested", WRONG)
def accumulated_gradients_are_reduced_again(patch):
    """What earlier passes left goes through each further reduction, which divides it once more."""
    patch.rewrite(Unit.reduce, "shard.grad.add_(piece)", "shard.grad.div_(ranks).add_(piece)")


@modelled_on("https://github.com/areal-project/AReaL/issues/312")
@caught("clip.norm_and_result", "l2-full", "wrong gradient norm")
def finite_norms_are_not_reduced(patch):
    """Each rank takes the norm of its own shards for that of the model."""
    summed = "dist.all_reduce(norm.pow_(norm_type), dist.ReduceOp.SUM, self._shared.group)"
    patch.rewrite(ShardedModel.clip_grad_norm, summed, "norm.pow_(norm_type)")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/762")
@caught("state.load", "fresh-full-fp16", "wrong (output|state) after [12] step")
def first_step_undoes_a_load_under_mixed_precision(patch):
    """A load reaches the weights that forward uses, and the step starts from the old masters."""

    @patch.before(ShardedModel, "load_state_dict")
    def _(model, state):
        for unit in model.units.values():
            if unit.shared.param_dtype:
                unit.masters = {shard: shard.detach().clone() for shard in unit.shards}

    @patch.after(Unit, "reduce")
    def _(unit, shards, grads):
        for shard, master in vars(unit).pop("masters", {}).items():
            shard.data.copy_(master)


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/3090")
@caught("state.load_frozen", "", r"wrong state after loading: inner\.core")
def loading_restores_only_what_the_optimizer_has(patch):
    """Frozen parameters stay as the model was built."""
    cut = "unit.cut(state[name])"
    patch.rewrite(ShardedModel.load_state_dict, cut, f"{cut} if shard.requires_grad else shard")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/1380")
@caught("state.full", "buffers", "wrong state before any step")
def state_dict_cuts_the_padding_from_the_wrong_end(patch):
    """The state is right only for parameters that the ranks divide evenly."""

    @patch.around(ShardedModel, "state_dict")
    def _(original, model):
        state = original(model)
        for name, _ in model.module.named_parameters():
            padded = layout.rows(state[name], dist.get_world_size()).flatten()
            state[name] = padded[-state[name].numel() :].view_as(state[name])
        return state


@modelled_on("https://github.com/pytorch/pytorch/issues/149100")
@caught("memory.reading_state", "", "after three readings the device holds")
def state_dicts_are_never_freed(patch):
    """Something keeps a reference to the whole tensors of each state dict."""

    @patch.around(ShardedModel, "state_dict")
    def _(original, model):
        state = original(model)
        vars(model).setdefault("given", []).append(dict(state))
        return state


@modelled_on("https://github.com/facebookresearch/fairscale/pull/427")
@caught("precision.buffer_updates", "buffer-none", "calls")
def integer_buffers_are_cast_with_the_parameters(patch):
    """Under mixed precision, integer buffers pass through the dtype of compute."""

    @patch.after(ShardedModel, "__init__")
    def _(model, *args):
        for buffer in model.module.buffers():
            if model._shared.param_dtype and not buffer.is_floating_point():
                buffer.copy_(buffer.to(model._shared.param_dtype))


@modelled_on("https://github.com/facebookresearch/fairscale/pull/449")
@caught("precision.forward_dtypes", "param-fp16-reduce-none-buffer-none", "buffer in forward")
def buffers_keep_only_the_digits_of_the_low_precision(patch):
    """Buffers are rounded like the parameters, although nobody asked, and have no masters."""

    @patch.after(ShardedModel, "__init__")
    def _(model, *args):
        for buffer in model.module.buffers():
            if model._shared.param_dtype and buffer.is_floating_point():
                buffer.copy_(buffer.to(model._shared.param_dtype))


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/5606")
@caught("stream.training", "plain", "stream race.*reduce_scatter")
def bucket_is_refilled_while_it_is_reduced(patch):
    """Units share one bucket. The reduction waits for its filling, but not the next filling for
    the reduction."""
    bucket = "vars(shared).setdefault(f'bucket{table.shape}{dtype}', table).copy_(table)"
    wait = "streams.reduce.wait_stream(streams.compute)"
    patch.rewrite(Unit.reduce, wait, f"table = {bucket}; {wait}")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/8080")
@caught("stream.training", "plain", "stream race.*reduce_scatter")
def reduction_waits_for_one_of_two_streams_that_fill_it(patch):
    """Another stream writes a part of the bucket, and the reduction waits for compute alone."""
    wait = "streams.reduce.wait_stream(streams.compute)"
    lines = [
        "streams.gather.wait_stream(streams.compute)",
        "Streams.lend(table, streams.gather)",
        "with streams.on(streams.gather): table[:, :1].mul_(1)",
        wait,
    ]
    patch.rewrite(Unit.reduce, wait, "\n        ".join(lines))


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/5059")
@caught("stream.training", "plain", "stream race.*gather")
def backward_gathers_from_a_copy_that_is_not_finished(patch):
    """A side stream copies the shards after forward, and backward gathers that without waiting."""

    @patch.after(Unit, "release")
    def _(unit):
        if torch._C._current_graph_task_id() < 0:
            streams = unit.shared.streams
            streams.reduce.wait_stream(streams.compute)
            with streams.on(streams.reduce):
                unit.second = [shard.detach().clone() for shard in unit.shards]

    in_backward = "torch._C._current_graph_task_id() >= 0"
    source = f"gather(self.second if {in_backward} else self.shards,"
    patch.rewrite(Unit._gather, "gather(self.shards,", source)


@modelled_on("https://github.com/deepspeedai/DeepSpeed/issues/7670")
@caught("memory.peaks", "", "the peak of .*: each layer")
def forward_frees_its_units_only_at_its_end(patch):
    """What forward has gathered stays until the root returns."""

    @patch.around(Unit, "release")
    def _(original, unit):
        if torch._C._current_graph_task_id() >= 0:
            return original(unit)
        waiting = vars(unit.shared).setdefault("waiting", [])
        waiting.append(unit)
        if len(waiting) == unit.shared.holds:
            while waiting:
                original(waiting.pop())
        return None


@modelled_on("https://github.com/pytorch/pytorch/issues/154655")
@caught("wrap.root_freed", "nested", "after forward, .* are still gathered")
def root_stays_gathered_although_it_was_to_be_freed(patch):
    """The root keeps its whole parameters after forward, as if backward were sure to come next."""
    free = "slot.padded.untyped_storage().resize_(0)"
    inner = "self.shared.holds or torch._C._current_graph_task_id() >= 0"
    patch.rewrite(Unit.release, free, f"({inner}) and {free}")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/1698")
@caught("memory.checkpointing", "", "each layer")
def inputs_for_recomputation_outlive_backward(patch):
    """What a checkpointed unit kept for its backward is never let go."""

    @patch.before(calls, "call")
    def _(unit, forward, *args, **kwargs):
        if getattr(getattr(forward, "__self__", None), "checkpointed", False):
            vars(unit).setdefault("stashed", []).append(args[0].detach())
