"""Faults in how FSDP2 goes with split layers, experts, pipelines and other layouts."""

import torch
import torch.distributed as dist
from planted_fsdp2_gradients import before_reduction, caught
from torch import nn
from torch.distributed import pipelining
from torch.distributed.checkpoint import planner_helpers, staging
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_common import DDPMeshInfo, TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor, Shard

from fsdp_conformance.adapters import torch_parallel
from fsdp_conformance.adapters.torch_parallel import Pipelined, layers, pipeline
from fsdp_conformance.harness import Schedule

GRADIENTS, LOADED = "wrong gradients after 0 steps", "wrong state after loading"
Stage = pipelining.PipelineStage.__mro__[1]


def is_split(parameters):
    return any(each.is_dtensor for each in parameters)


def holds_experts(parameters):
    return any(each.is_dtensor and each.sharded_param.dim() == 3 for each in parameters)


def scale_gradients(patch, factor):
    """`factor` takes the arguments of a reduction."""

    @before_reduction(patch)
    def _(given):
        for grad in given["unsharded_grads"]:
            grad.mul_(factor(given))


def skip_the_last_wait(patch, applies):
    """Where that `applies` to a group, the step does not wait for the reductions."""

    @patch.before(FSDPParamGroup, "finalize_backward")
    def _(group):
        if applies(group):
            group.comm_ctx._last_post_reduce_events = {}


@caught("parallel.tensor", "even-sequence", f"{GRADIENTS}: .*blocks.0.norm")
@caught("parallel.tensor_accumulation", "no-sync", f"{GRADIENTS}: .*blocks.0.norm")
def partial_gradients_of_norms_are_not_summed(patch):
    """Each rank keeps what its own part of the sequence gave."""

    @patch.around(FSDPParam, "_get_grad_inner_tensor")
    def _(original, param, grad):
        return grad._local_tensor if isinstance(grad, DTensor) else original(param, grad)


@caught("parallel.tensor", "even-features", f"{GRADIENTS}: .*exactly 0.5×")
@caught("parallel.tensor_joined", "", GRADIENTS)
def split_layers_are_averaged_over_the_whole_mesh(patch):
    """The divisor counts the ranks that split a layer too."""
    scale_gradients(patch, lambda given: 0.5 if is_split(given["fsdp_params"]) else 1)


@caught("parallel.tensor_options", "bf16", "wrong output after 1 step")
def the_cast_of_a_split_layer_is_cached(patch):
    """It is made once, and never again after a step."""

    @patch.around(_fsdp_collectives, "_get_param_all_gather_inputs")
    def _(original, parameters):
        return [
            vars(each).setdefault("cast", fresh) if each.is_dtensor and each.param_dtype else fresh
            for each, fresh in zip(parameters, original(parameters), strict=True)
        ]


@caught("parallel.tensor_replicas", "w4", GRADIENTS)
@caught("parallel.experts_options", "replicas", f"{GRADIENTS}: blocks.0.experts")
def replicas_of_divided_models_do_not_meet(patch):
    """Split layers and experts are reduced within their replica alone."""

    @before_reduction(patch)
    def _(given):
        if is_split(given["fsdp_params"]):
            given["all_reduce_group"] = None


@caught("parallel.tensor_clip", "l2", "wrong gradient norm")
@caught("parallel.experts_clip", "l2", "wrong gradient norm")
def the_norm_stops_at_the_shard_group(patch):
    """The parts that lie along the mesh's last dimension are taken for copies."""

    def total(grads, order):
        powers = sum(each.to_local().abs().pow(order).sum() for each in grads)
        dist.all_reduce(powers, group=grads[0].device_mesh.get_group(0))
        return powers ** (1 / order)

    patch.replace(nn.utils, "get_total_norm", total)


@caught("parallel.tensor_memory", "", "each layer of")
def split_layers_stay_gathered(patch):
    """They are not freed after their forward."""

    @patch.around(FSDPParamGroup, "reshard")
    def _(original, group):
        if not (is_split(group.fsdp_params) and group._training_state == TrainingState.FORWARD):
            original(group)


@caught("parallel.tensor_traffic", "", "activations for each layer move")
def split_layers_are_gathered_across_their_parts(patch):
    """And the result is dropped."""

    @patch.after(FSDPParam, "to_unsharded")
    def _(param):
        if param.is_dtensor:
            param.unsharded_param.detach().full_tensor().sum()


@caught("parallel.tensor_streams", "", "stream race")
@caught("parallel.experts_streams", "", "stream race")
def the_step_does_not_wait_for_divided_models(patch):
    """The last reductions on a mesh of several dimensions may still be running."""
    divided = []
    patch.after(FSDPParam, "_init_sharding_spec_tp")(lambda *_: divided.append(True))
    skip_the_last_wait(patch, lambda _: divided)


@caught("parallel.tensor_checkpoint", "to-unsplit", LOADED)
@caught("parallel.tensor_state_dict", "even", "wrong")
@caught("parallel.experts_checkpoint", "to-undealt", LOADED)
def shards_of_parts_are_taken_to_lie_in_rank_order(patch):
    """Their placement forgets that the parts were cut first, so rows trade places in a file."""

    @patch.after(FSDPParam, "_init_sharding_spec_tp")
    def _(param, *_):
        spec = param._sharding_spec
        plain = [Shard(p.dim) if hasattr(p, "split_factor") else p for p in spec.placements]
        param._sharding_spec = type(spec)(spec.mesh, tuple(plain), tensor_meta=spec.tensor_meta)


@caught("parallel.async_save", "plain", LOADED)
@caught("parallel.tensor_async_save", "", LOADED)
def the_writer_reads_the_live_shards(patch):
    """Nothing is copied before training goes on."""
    patch.replace(staging.DefaultStager, "stage", lambda stager, state, **_: state)


@caught("parallel.experts", "uneven-two-shards", f"{GRADIENTS}: blocks.0.experts.*exactly 2×")
@caught("parallel.experts_dimension", "", f"{GRADIENTS}: blocks.0.experts")
@caught("parallel.experts_one_shard", "", f"{GRADIENTS}: blocks.0.experts.*exactly 4×")
def experts_are_averaged_over_their_own_ranks(patch):
    """Their divisor is the size of their shard group."""
    patch.skip(FSDPModule, "set_gradient_divide_factor")


@caught("parallel.experts", "empty-two-shards", f"{GRADIENTS}: blocks.0.experts")
def experts_without_tokens_send_what_their_buffer_held(patch):
    """It is not cleared where a rank has no gradient to put there."""

    @before_reduction(patch)
    def _(given):
        if holds_experts(given["fsdp_params"]):
            for grad in given["unsharded_grads"]:
                grad.copy_(grad if grad.any() else torch.full_like(grad, 1e-3))


@caught("parallel.experts_accumulation", "synced", f"{GRADIENTS}: blocks.0.experts")
def the_divisor_of_experts_meets_earlier_passes(patch):
    """Each reduction divides what has been accumulated too."""

    @before_reduction(patch)
    def _(given):
        for each in given["fsdp_params"] if holds_experts(given["fsdp_params"]) else ():
            if each.sharded_param.grad is not None:
                each.sharded_param.grad.div_(given["gradient_divide_factor"])


@caught("parallel.pipeline", "interleaved-nested", GRADIENTS)
def a_stage_reduces_only_its_root(patch):
    """The schedule's last backward does not reach the units inside."""
    patch.rewrite(
        Stage.perform_reduce_grad,
        "fsdp_module.set_requires_gradient_sync(True)",
        "fsdp_module.set_requires_gradient_sync(True, recurse=False)",
    )


@caught("parallel.pipeline_options", "1f1b-bf16", GRADIENTS)
def microbatches_in_low_precision_replace_each_other(patch):
    """While a stage stays gathered, the sum in the reduction's dtype is started anew."""

    @patch.around(FSDPParam, "accumulate_unsharded_grad_if_needed")
    def _(original, param):
        if hasattr(param, "_unsharded_param") and param.unsharded_param.grad is not None:
            param.unsharded_accumulated_grad = None
        original(param)


@caught("parallel.pipeline_frees", "1f1b", "are still gathered")
@caught("parallel.pipeline", "1f1b-flat", f"{GRADIENTS}: .*exactly 4×")
def stages_stay_gathered(patch):
    """So the schedule does not find the gradients that it has to scale."""
    patch.rewrite(Stage.perform_reduce_grad, "after_backward(True)", "after_backward(False)")


@caught("parallel.pipeline_clip", "", "wrong gradient norm")
def each_stage_clips_by_its_own_norm(patch):
    """The stages do not exchange theirs."""

    @patch.around(Pipelined, "of_all_stages")
    def _(original, sharded, named):
        is_norm = all(each.dim() == 0 for each in named.values())
        return dict(named) if is_norm else original(sharded, named)


@caught("parallel.pipeline_streams", "1f1b", "stream race")
def the_step_does_not_wait_for_a_schedule(patch):
    """Its reductions are started by hand, and nothing waits for them."""
    scheduled = []
    patch.before(Stage, "perform_reduce_grad")(lambda *_: scheduled.append(True))
    skip_the_last_wait(patch, lambda _: scheduled)


@caught("parallel.pipeline_checkpoint", "", LOADED)
def later_stages_are_not_loaded(patch):
    """A rank reads nothing of the model where it lacks the first stage."""

    @patch.around(planner_helpers, "_create_read_items")
    def _(original, name, *args):
        return [] if name.startswith("model.1.") else original(name, *args)


@caught("parallel.context", "halves", GRADIENTS)
def the_gradients_of_keys_are_averaged_around_the_ring(patch):
    """They should be summed."""
    from torch.distributed.tensor.experimental._context_parallel import _attention

    plain = _attention._templated_ring_attention_backward

    def backward(*args, **kwargs):
        query, key, *rest = plain(*args, **kwargs)
        return query, key / 2, *rest

    patch.replace(_attention, "_templated_ring_attention_backward", backward)


@caught("parallel.shard_dimension", "plain", "the shard of 0.weight")
def the_dimension_is_ignored(patch):
    """Every parameter is cut by rows, and all numbers are right."""

    @patch.around(FSDPParam, "_init_sharded_param")
    def _(original, param, weight, device, placement, mesh):
        original(param, weight, device, None, mesh)


@caught("parallel.shard_dimension_checkpoint", "to-rows", LOADED)
def columns_are_saved_in_the_wrong_order(patch):
    """The offsets of shards along the second dimension count from the end."""

    @patch.around(planner_helpers, "compute_local_shape_and_global_offset")
    def _(original, shape, mesh, placements):
        size, offset = original(shape, mesh, placements)
        if len(shape) == 2 and placements[-1].is_shard(1):
            offset = (offset[0], shape[1] - size[1] - offset[1])
        return size, offset


@caught("parallel.partial_reshard", "plain", "wrong input gradient")
def the_smaller_group_keeps_the_wrong_half(patch):
    """So backward gathers a unit with its halves exchanged."""
    patch.rewrite(
        FSDPParam.to_sharded_post_forward,
        "0, sharded_numel * shard_rank,",
        "0, sharded_numel * (shard_world_size - 1 - shard_rank),",
    )


@caught("parallel.partial_reshard_bytes", "", "the model is gathered")
def a_number_of_ranks_means_all(patch):
    """A unit is resharded as usual, and all numbers are right."""

    @patch.around(_fsdp_init, "_get_post_forward_mesh_info")
    def _(original, after_forward, mesh):
        return original(bool(after_forward), mesh)


@caught("parallel.pipeline_order", "1f1b", "4 microbatches in flight")
def all_forwards_come_first(patch):
    """1F1B runs as GPipe does, and all numbers are right."""
    order = pipelining.ScheduleGPipe._step_microbatches
    patch.replace(pipelining.Schedule1F1B, "_step_microbatches", order)


@caught("parallel.pipeline_order", "zero-bubble", "is computed with that of its input")
def backwards_are_never_split(patch):
    """The interleaved schedule stands in for the zero-bubble one."""
    stand_in = {Schedule.ZERO_BUBBLE: pipelining.ScheduleInterleaved1F1B}
    patch.replace(pipeline, "_SCHEDULES", pipeline._SCHEDULES | stand_in)


@caught("parallel.tensor_sequence", "", "must get 2 of the 4 positions")
def the_sequence_is_never_divided(patch):
    """All numbers are right."""
    style = layers._style
    patch.replace(layers, "_style", lambda split, sequence: style(split, False))


@caught("parallel.experts", "uneven-one-shard", "computes with 4 experts, and was dealt 1")
def every_rank_keeps_all_experts(patch):
    """They are not dealt out."""
    patch.replace(torch_parallel, "deal_experts", lambda model, recipe: None)


@caught("parallel.experts_divided", "", "the ranks hold 2.00× the experts")
def ranks_with_the_same_experts_are_replicas(patch):
    """The experts are not sharded, and all numbers are right."""

    @patch.around(FSDPParam, "_init_sharded_param")
    def _(original, param, weight, device, placement, mesh):
        if isinstance(weight, DTensor) and weight.dim() == 3:
            mesh = DDPMeshInfo(mesh.mesh, replicate_mesh_dim=0)
        original(param, weight, device, placement, mesh)


@caught("parallel.tensor_plain_clip", "", GRADIENTS)
def each_mesh_is_clipped_by_its_own_norm(patch):
    """In place of the error about different meshes."""
    plain = nn.utils.clip_grad_norm_

    def clip(weights, *args):
        meshes = {}
        for weight in weights:
            meshes.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
        return [plain(each, *args) for each in meshes.values()][-1]

    patch.replace(nn.utils, "clip_grad_norm_", clip)


@caught("parallel.pipeline_order", "interleaved", r"dealt the stages \['0', '2'\], and runs")
def every_rank_runs_all_stages(patch):
    """One microbatch after the other, and all numbers are right."""

    def run_schedule(sharded, inputs, targets, loss):
        count, losses = sharded.recipe.pipeline.microbatches, []
        for x, y in zip(inputs.chunk(count), targets.chunk(count), strict=True):
            losses.append(loss(sharded.module(x), y))
            (losses[-1] / count).backward()
        return losses

    patch.replace(torch_parallel, "keep_own_stages", lambda model, recipe: [*model._modules])
    patch.replace(Pipelined, "run_schedule", run_schedule)
