"""Faults in how an FSDP2 model is initialised, saved and loaded."""

from functools import partial

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.tensor._random import OffsetBasedRNGTracker

caught = partial(caught_by, impl="torch-fsdp2")


@modelled_on("https://github.com/pytorch/pytorch/issues/196562")
@caught("init.shards_differ", "resident", "random values are copies")
def each_parameter_draws_the_same_random_numbers(patch):
    """The generator is put back after each sharded parameter has been filled."""

    @patch.around(OffsetBasedRNGTracker, "_set_post_op_offset")
    def _(original, tracker, state, spec, old_offset):
        state.offset = old_offset


@modelled_on("https://github.com/allenai/OLMo-core/pull/319")
@caught("init.replicas_agree", "hybrid", "differs from rank 0's")
def replicas_draw_different_random_numbers(patch):
    """Each replica fills its shards from a place of its own in the random stream."""

    @patch.after(OffsetBasedRNGTracker, "_set_pre_op_offset")
    def _(tracker, state, spec):
        state.offset = state.offset + dist.get_rank() // spec.mesh.size(-1) * 2**20


@modelled_on("https://github.com/deepspeedai/DeepSpeed/pull/4396")
@caught("state.resume_sharded", "adam-full-fp32-resident", "rank 1: .*after loading: step of")
def resuming_restarts_the_count_of_steps_on_one_rank(patch):
    """The last rank loads Adam's moments, but not the count that corrects their bias."""

    @patch.after(helpers, "_load_optim_state_dict")
    def _(model, optimizers, *unused):
        for optimizer in optimizers if on_last_rank() else ():
            for state in optimizer.state.values():
                if "step" in state:
                    state["step"] = torch.zeros_like(state["step"])


@modelled_on("https://github.com/pytorch/pytorch/issues/143828")
@caught("state.resume_settings", "whole", "wrong output after 3 steps")
def only_the_first_group_gets_its_settings_back(patch):
    """The optimizer's other groups go on with what they were built with."""

    @patch.around(helpers, "_load_optim_state_dict")
    def _(original, model, optimizers, *more):
        built = [[dict(group) for group in each.param_groups] for each in optimizers]
        original(model, optimizers, *more)
        for optimizer, groups in zip(optimizers, built, strict=True):
            optimizer.param_groups[1:] = groups[1:]


@modelled_on("https://github.com/pytorch/pytorch/issues/140900")
@caught("state.resume_scheduler", "sharded", "initial_lr must be 0.25")
def loading_drops_what_a_scheduler_added(patch):
    """A group's entries that are no arguments of the optimizer, such as `initial_lr`, are lost."""

    @patch.after(helpers, "_load_optim_state_dict")
    def _(model, optimizers, *unused):
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                for key in group.keys() - {"params", *optimizer.defaults}:
                    del group[key]


@caught("state.load_from_rank0", "plain", "rank 1: .*wrong output after 0")
def scalar_buffers_are_not_broadcast(patch):
    """Of a state that only rank 0 has, tensors without dimensions reach no other rank."""

    @patch.around(helpers, "_broadcast_state_dict")
    def _(original, whole, mine, *args, **kwargs):
        scalars = {name: value for name, value in mine.items() if value.dim() == 0}
        original(whole, mine, *args, **kwargs)
        if dist.get_rank():
            mine.update(scalars)


@caught("state.rank0_only", "plain", "echo.weight is missing")
def state_for_rank_0_has_a_tied_weight_once(patch):
    """A state dict on the CPU lists a tied weight under its first name only."""

    @patch.around(helpers, "_get_model_state_dict")
    def _(original, model, info):
        state = original(model, info)
        again = dict(model.named_parameters(remove_duplicate=False)).keys()
        again -= dict(model.named_parameters()).keys()
        return {k: v for k, v in state.items() if not (info.cpu_offload and k in again)}


@caught("state.resume_frozen", "sharded", "after loading: inner.core.weight")
def sharded_checkpoints_leave_out_frozen_parameters(patch):
    """A frozen parameter keeps the values that the resuming model was built with."""

    @patch.around(helpers, "_load_model_state_dict")
    def _(original, model, state, info):
        own = {k: p.detach().clone() for k, p in model.named_parameters() if not p.requires_grad}
        return original(model, state if info.full_state_dict else state | own, info)

    @patch.around(helpers, "_get_model_state_dict")
    def _(original, model, info):
        return {name: value.clone() for name, value in original(model, info).items()}
