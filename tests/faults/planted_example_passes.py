"""Faults in the example's forward and backward: values, precision, memory, traffic and streams."""

import dataclasses
from functools import partial

import torch
from planting import caught_by, modelled_on, on_last_rank

from tinyfsdp import calls, layout
from tinyfsdp.unit import Unit

caught = partial(caught_by, impl="tinyfsdp")
ADD = "piece if shard.grad is None else shard.grad.add_(piece)"


@modelled_on("https://github.com/facebookresearch/fairscale/pull/784")
@caught("train.unit_called_twice", "in-a-row-sgd", "wrong gradients after 0 steps: blocks.1")
def second_call_in_one_backward_replaces_the_gradient(patch):
    """Gradients add up between backward passes, but not between two calls within one."""

    @patch.before(Unit, "reduce")
    def _(unit, shards, grads):
        task = torch._C._current_graph_task_id()
        if getattr(unit, "task", None) == task:
            for shard in shards:
                shard.grad = None
        unit.task = task


@modelled_on("https://github.com/ServiceNow/Fast-LLM/issues/550")
@caught("accumulate.single_rank", "nested", "wrong gradients after 0 steps")
def lone_rank_keeps_only_the_last_pass(patch):
    """In a group of one rank, a gradient replaces the one before."""
    patch.rewrite(Unit.reduce, "if shard.grad is None", "if shard.grad is None or ranks == 1")


@caught("wrap.subgroup", "sgd", "exactly 0.5×")
def mean_is_taken_over_the_world(patch):
    """A group's sum is divided by the number of all ranks."""
    patch.rewrite(layout.average, "group.size()", "dist.get_world_size()")


@caught("train.steps", "single-sgd", "wrong gradients after 1 step: gate: 1 of 7")
def one_element_is_stale_in_the_second_step(patch):
    """In a unit's second reduction alone, the last rank repeats the first element of its first."""

    @patch.after(Unit, "reduce")
    def _(unit, shards, grads):
        seen = vars(unit).setdefault("seen", [])
        with unit.shared.streams.on(unit.shared.streams.reduce):
            if on_last_rank() and shards[0].grad is not None:
                seen.append(shards[0].grad[0].clone())
                if len(seen) == 2:
                    shards[0].grad[0] = seen[0]


@caught("train.used_by_some_ranks", "inner-full", "wrong gradients after 0 steps")
def rank_drops_the_gradient_of_what_it_did_not_use(patch):
    """A rank keeps its shard of a gradient only if it took part in computing that."""
    patch.rewrite(Unit.reduce, "grad is not None or flag", "grad is not None")


@caught("train.unused_parameters_rest", "inner", "wrong state after 2 steps: inner.b")
def unused_parameter_gets_a_gradient_of_zeros(patch):
    """Weight decay and momentum then move a parameter that no rank used."""
    patch.rewrite(Unit.reduce, "grad is not None or flag", "True")


@modelled_on("https://github.com/facebookresearch/fairscale/pull/714")
@caught(
    "train.frozen_units",
    "innermost-sgd",
    "wrong gradients after 0 steps: inner.core.bias.*expected 0,",
)
def sharding_thaws_frozen_vectors(patch):
    """A bias that was frozen before sharding is trained."""
    patch.rewrite(Unit._take, "whole.requires_grad)", "whole.requires_grad or whole.dim() == 1)")


@modelled_on("https://github.com/facebookresearch/lingua/pull/75")
@caught("wrap.tied_across_units", "siblings", "wrong gradients after 0 steps: 1.0.weight")
def weight_tied_across_units_is_untied_in_silence(patch):
    """Each of the two units shards and trains a copy of its own."""
    patch.rewrite(Unit._take, 'vars(whole).get("is_sharded")', "False")


@modelled_on("https://github.com/NVIDIA/Megatron-LM/pull/6336")
@caught("precision.training", "bf16-same-full-resident-sgd", "wrong output after 1 step")
def low_precision_weights_of_one_rank_are_never_refreshed(patch):
    """Under mixed precision the last rank goes on sending the shards that it cast first."""
    cast = {}

    @patch.around(layout, "gather")
    def _(original, shards, padded, group):
        if on_last_rank() and padded[0].dtype != shards[0].dtype:
            shards = [cast.setdefault(each, each.detach().to(padded[0].dtype)) for each in shards]
        original(shards, padded, group)


@modelled_on("https://github.com/pytorch/pytorch/issues/186998")
@caught("precision.reduction_after_thaw", "", "mean is not that of fp32: a.w")
def unit_that_starts_frozen_forgets_the_reduction_dtype(patch):
    """A unit that is frozen in its first forward reduces in the dtype of compute once thawed."""

    @patch.before(Unit, "hold")
    def _(unit):
        vars(unit).setdefault("started_frozen", not any(s.requires_grad for s in unit.shards))

    patch.rewrite(
        Unit.reduce, "shared.reduce_dtype or", "not self.started_frozen and shared.reduce_dtype or"
    )


@caught("accumulate.master_precision", "full", "expected 2050, got 2048")
def reduced_gradients_add_up_in_the_dtype_of_the_wire(patch):
    """The sum of two passes is rounded to the reduction's dtype."""
    patch.rewrite(Unit.reduce, ADD, f"{ADD}.to(dtype).to(shard.dtype)")


@caught("precision.integer_inputs", "", "wrong output")
def integer_inputs_pass_through_the_low_precision(patch):
    """Integers keep their dtype, but large ones are rounded on the way."""
    patch.rewrite(calls.call, "else x\n", "else x.to(dtype).to(x.dtype)\n")


@caught("train.dataclasses", "", "wrong (input )?gradient")
def last_field_of_a_dataclass_is_cut_from_the_graph(patch):
    """The last tensor of a dataclass that a unit returns is passed on detached."""

    @patch.around(calls, "call")
    def _(original, unit, forward, /, *args, **kwargs):
        output = original(unit, forward, *args, **kwargs)
        if dataclasses.is_dataclass(output):
            name = [k for k, v in vars(output).items() if torch.is_tensor(v)][-1]
            return dataclasses.replace(output, **{name: getattr(output, name).detach()})
        return output


@modelled_on("https://github.com/pytorch/xla/pull/5484")
@caught("memory.frozen_layers", "first", "peak of backward: each layer")
def frozen_unit_stays_gathered_until_backward_ends(patch):
    """Nothing tells a unit without gradients that its part of the backward is over."""
    patch.rewrite(calls.call, "if frozen else []", "if False else []")


@caught("memory.releases_original", "", "after sharding: each layer")
def shard_is_a_view_of_the_whole_weight(patch):
    """A model that is on the device already keeps all its memory there."""
    patch.rewrite(Unit._take, "copy=True", "copy=False")


@caught("memory.steady", "", "rank 1: .*readings grew")
def one_rank_keeps_a_number_from_each_reduction(patch):
    """The last rank leaks one small tensor for each unit and step."""

    @patch.after(Unit, "reduce")
    def _(unit, shards, grads):
        if on_last_rank():
            vars(unit).setdefault("log", []).append(shards[0].new_zeros(1))


@modelled_on("https://github.com/pytorch/pytorch/pull/175406")
@caught("comm.checkpointing", "around", "the model is gathered, and must be from 1 to 2")
def recomputation_gathers_a_whole_unit_again(patch):
    """A unit that is gathered for its backward is gathered once more when it is recomputed."""

    @patch.around(calls, "call")
    def _(original, unit, forward, /, *args, **kwargs):
        if unit._holds and unit.slots:
            spare = [slot.padded.new_empty(slot.padded.shape) for slot in unit.slots]
            layout.gather(unit.shards, spare, unit.shared.group)
        return original(unit, forward, *args, **kwargs)


@caught("comm.dtypes", "same", "2.00× the model is gathered")
def shards_travel_in_full_precision(patch):
    """Parameters are cast after the gather, and not before it."""
    patch.rewrite(layout.gather, ".to(padded[0].dtype)", "")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/7965")
@caught("stream.training", "plain", "stream race.*was freed.*reduce_scatter")
def gradients_can_be_recycled_while_they_are_reduced(patch):
    """The allocator is not told that the reduction's stream reads the table of gradients."""
    patch.rewrite(Unit.reduce, "Streams.lend(table, streams.reduce)", "pass")


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/7898")
@caught("stream.own_stream", "", "stream race.*reduce_scatter")
def reduction_waits_for_the_default_stream(patch):
    """That is the wrong one for a model that runs on another."""
    patch.rewrite(
        Unit.reduce, "wait_stream(streams.compute)", "wait_stream(streams._api.default_stream())"
    )


@caught("stream.evaluation", "", "stream race.*in gather.*in step")
def evaluation_does_not_wait_for_the_step(patch):
    """Without gradients, a gather may read shards that the optimizer is still writing."""
    patch.rewrite(Unit.hold, "shared.holds == 0:", "shared.holds == 0 and not self.evaluating:")

    @patch.around(calls, "call")
    def _(original, unit, forward, /, *args, **kwargs):
        unit.evaluating = not torch.is_grad_enabled()
        return original(unit, forward, *args, **kwargs)
