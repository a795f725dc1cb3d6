"""Faults in state dicts and checkpoints."""

import torch
import torch.distributed as dist
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _optim_utils, _state_dict_utils

from fsdp_conformance.adapters.torch_like import TorchLikeSharded

READ = "_full_post_state_dict_hook"
LOADED = "_full_post_load_state_dict_hook"


def nudge(tensor, factor=1 + 2**-20):
    """Change the last element on the last rank, by default in its last few bits."""
    if on_last_rank() and tensor.numel():
        tensor.detach().view(-1)[-1] *= factor


def moments(optimizer, key):
    return [state[key] for state in optimizer.state.values() if key in state]


@caught_by("state.full", "tied", r"wrong state before any step: echo\.weight is missing")
@caught_by("state.into_plain_model", "tied", r"echo\.weight is missing")
def tied_weights_appear_once(patch):
    """A state dict leaves out a tied weight's second name."""

    @patch.after(_state_dict_utils, READ)
    def _(module, unit, state, prefix):
        for name, *_ in _state_dict_utils._shared_param_name_infos(module, unit):
            del state[f"{prefix}{name}"]


@caught_by("state.full", "buffers", r"head\.serial")
@caught_by("state.state_dict", "full-fp32-resident", r"head\.serial")
def integer_buffers_pass_through_floats(patch):
    """Large integers lose their last digits in a state dict."""

    @patch.after(_state_dict_utils, READ)
    def _(module, unit, state, prefix):
        if prefix.endswith("head."):
            state[f"{prefix}serial"] = state[f"{prefix}serial"].float().long()


@caught_by("state.reading_changes_nothing", "nested", "wrong gradients after 0 steps")
def reading_forgets_gradients(patch):
    """A state dict drops the gradients that wait for the step."""

    @patch.after(_state_dict_utils, READ)
    def _(module, unit, state, prefix):
        unit._flat_param.grad = None


@caught_by("state.reading_before_backward", "full", "wrong gradients after 0 steps")
def reading_spoils_the_coming_backward(patch):
    """A state dict between forward and backward leaves gradients undivided."""

    @patch.after(_state_dict_utils, READ)
    def _(module, unit, state, prefix):
        unit._gradient_postdivide_factor = unit._gradient_predivide_factor = 1.0


@caught_by("state.rank0_only", "plain", "only rank 0 may get parameters")
def rank0_only_is_ignored(patch):
    """Every rank gets the state."""

    @patch.around(FSDP, "set_state_dict_type")
    def _(original, module, kind, config=None, *more):
        if getattr(config, "rank0_only", False):
            config = type(config)(offload_to_cpu=True, rank0_only=False)
        return original(module, kind, config, *more)


@caught_by("state.load", "fresh-full-fp32-resident", "wrong state after loading.*1 of")
@caught_by("state.whole_other_world", "", "wrong state after loading.*1 of")
def loading_changes_the_last_bits(patch):
    """The last rank's last element of the root is loaded slightly wrong."""

    @patch.after(_state_dict_utils, LOADED)
    def _(module, unit, *args, **kwargs):
        if unit._is_root:
            nudge(unit._flat_param._local_shard[:-1])


@caught_by("state.load_mismatch", "extra", "STATE_MISMATCH.*got no error")
def loading_is_not_strict(patch):
    """Keys that do not fit are passed over."""

    @patch.around(FSDP, "load_state_dict")
    def _(original, unit, state):
        return original(unit, state, strict=False)


@caught_by("state.load_from_rank0", "plain", "wrong (output|state)", impl="torch-fsdp2")
def broadcast_misses_a_buffer(patch):
    """The last rank keeps one buffer of its own."""

    @patch.around(helpers, "set_model_state_dict")
    def _(original, model, state, **arguments):
        own = model.head.serial.clone()
        original(model, state, **arguments)
        if on_last_rank():
            model.head.serial.copy_(own)


@caught_by("state.wrong_config", "full", "WRONG_STATE_CONFIG.*got no error")
def a_wrong_config_is_dropped(patch):
    """The kind's default config silently takes its place."""

    @patch.around(FSDP, "set_state_dict_type")
    def _(original, module, kind, *configs):
        return original(module, kind)


@caught_by("state.optimizer", "plain-adam", r"wrong optimizer state.*exp_avg_sq.*1 of")
def one_moment_is_read_wrong(patch):
    """On the last rank, one element of one second moment is a thousandth too large."""

    @patch.around(_optim_utils, "_optim_state_dict")
    def _(original, *args, **kwargs):
        state = original(*args, **kwargs)
        moment = state["state"]["head.bias"]["exp_avg_sq"]
        nudge(moment, 1.001)
        return state


@caught_by("state.resume_whole", "adam-full-fp32-resident", r"optimizer state after loading.*1 of")
@caught_by("state.resume_sharded", "adam-full-fp32-resident", r"state after loading.*1 of")
@caught_by("state.resume_tied", "whole", r"optimizer state after loading.*1 of")
@caught_by("state.resume_frozen", "whole", r"optimizer state after loading.*1 of")
@caught_by("state.resume_empty_shards", "whole-unit", r"optimizer state after loading.*1 of")
@caught_by("state.whole_other_wrapping", "to-subblock", r"optimizer state after loading.*1 of")
@caught_by("state.sharded_other_wrapping", "to-root", r"optimizer state after loading.*1 of")
def one_moment_is_loaded_wrong(patch):
    """On the last rank, one element of one first moment is off in its last bits."""

    @patch.after(torch.optim.Optimizer, "load_state_dict")
    def _(optimizer, state_dict):
        nudge(moments(optimizer, "exp_avg")[0][:3])


@caught_by("state.sharded_other_world", "grow", "wrong (output|state|input gradient) after")
def one_moment_is_lost(patch):
    """On the last rank, one element of one first moment is loaded as zero."""

    @patch.after(torch.optim.Optimizer, "load_state_dict")
    def _(optimizer, state_dict):
        nudge(moments(optimizer, "exp_avg")[0][:3], 0)


@caught_by("state.resume_settings", "whole", "wrong (output|state)")
def settings_are_not_loaded(patch):
    """The last group keeps the learning rate that it was built with."""

    @patch.around(torch.optim.Optimizer, "load_state_dict")
    def _(original, optimizer, state):
        rate = optimizer.param_groups[-1]["lr"]
        original(optimizer, state)
        optimizer.param_groups[-1]["lr"] = rate


@caught_by("state.roll_back", "whole", "wrong optimizer state after loading: step of")
def step_counts_are_kept(patch):
    """An optimizer that has state keeps its own step counts."""

    @patch.around(torch.optim.Optimizer, "load_state_dict")
    def _(original, optimizer, state):
        steps = {weight: each["step"] for weight, each in optimizer.state.items()}
        original(optimizer, state)
        for weight, step in steps.items():
            optimizer.state[weight]["step"] = step


@caught_by("state.saving_changes_nothing", "whole", "saving changed the training")
def saving_rounds_a_moment(patch):
    """Reading the optimizer's state changes the last bits of the live first moments."""

    @patch.after(FSDP, "optim_state_dict")
    def _(model, optimizer, **arguments):
        for moment in moments(optimizer, "exp_avg"):
            moment.mul_(1 + 2**-21)


@caught_by("state.saving_before_first_step", "whole-adam", "wrong state after 1 step")
def saving_takes_a_step(patch):
    """An optimizer without state is given some by a step on zero gradients."""

    @patch.before(FSDP, "optim_state_dict")
    def _(model, optimizer, **arguments):
        helpers._init_optim_state(optimizer)


@caught_by("state.sharded_model_only", "trained", r"wrong state after loading: calls")
def sharded_load_misses_a_buffer(patch):
    """On every rank but the first, the counter keeps the value that it had."""

    @patch.around(TorchLikeSharded, "load_shards")
    def _(original, sharded, *args, **kwargs):
        own = sharded.module.calls.clone()
        original(sharded, *args, **kwargs)
        if dist.get_rank():
            sharded.module.calls.copy_(own)


@modelled_on("https://github.com/huggingface/transformers/pull/23111")
@caught_by("state.resume_whole", "adam-full-fp32-resident", "wrong optimizer state after loading")
def all_ranks_resume_with_the_first_ranks_moments(patch):
    """Each rank loads rank 0's shard of the optimizer's state."""

    @patch.after(torch.optim.Optimizer, "load_state_dict")
    def _(optimizer, state_dict):
        for moment in moments(optimizer, "exp_avg") + moments(optimizer, "exp_avg_sq"):
            dist.broadcast(moment, 0)


@modelled_on("https://github.com/facebookresearch/fairscale/issues/704")
@caught_by("precision.buffer_updates", "buffer-bf16", "torch.float32")
def buffers_are_saved_in_low_precision(patch):
    """A state dict has the parameters in full precision, and the buffers as forward uses them."""

    @patch.after(_state_dict_utils, READ)
    def _(module, unit, state, prefix):
        dtype = unit.mixed_precision.buffer_dtype
        for name, buffer in module.named_buffers():
            key = prefix + name.replace("_fsdp_wrapped_module.", "")
            if dtype and key in state and buffer.is_floating_point():
                state[key] = state[key].to(dtype)


@caught_by("state.sharded_within_group", "", "ValueError")
def the_worlds_last_rank_coordinates(patch):
    """A checkpoint's coordinator is counted in the world, and not in the model's group."""

    @patch.around(state_dict_saver, "_save_state_dict")
    def _(original, **arguments):
        return original(**arguments | {"coordinator_rank": dist.get_world_size() - 1})
