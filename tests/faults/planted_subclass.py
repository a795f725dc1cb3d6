"""Faults in how tensor subclasses and packed weights are gathered, freed and saved."""

import torch
from planted_fsdp2_gradients import caught
from planted_parallel import LOADED
from planting import caught_by
from torch.distributed.checkpoint import planner_helpers
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._flat_param import FlatParamHandle
from torch.distributed.fsdp._fully_shard import _fsdp_collectives, _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

OUTPUT = "wrong output after 0 steps"


def is_subclass(param):
    return hasattr(param._sharded_local_tensor, "fsdp_pre_all_gather")


def change_inputs(patch, change):
    """`change` takes a parameter and the tensors that it is about to send."""

    @patch.around(_fsdp_collectives, "_get_param_all_gather_inputs")
    def _(original, parameters):
        return list(map(change, parameters, original(parameters)))


@caught("subclass.training", "plain-trainable", "wrong output after [12] step")
def the_scale_of_the_first_gather_is_kept(patch):
    """Later codes are read with it."""

    @patch.before(FSDPParam, "init_unsharded_param")
    def _(param):
        if is_subclass(param):
            data = param._extensions_data
            data.all_gather_metadata = vars(param).setdefault("first", data.all_gather_metadata)


@caught("subclass.training", "grad-op-trainable", "wrong output after 3 steps")
def codes_are_made_anew_only_after_a_state_dict(patch):
    """A step leaves them as they are."""
    sent_before = {}

    @patch.before(torch.nn.Module, "state_dict")
    def _(module, *_, **__):
        if isinstance(module, FSDPModule):
            sent_before.clear()

    change_inputs(
        patch,
        lambda param, sent: sent_before.setdefault(param, sent) if is_subclass(param) else sent,
    )


@caught("subclass.checkpoint", "trainable-whole", r"wrong state dict: 0.base.weight has the shape")
def the_full_state_has_the_shard_of_a_subclass(patch):
    """Only plain shards are gathered."""

    @patch.around(helpers, "_maybe_full_or_cpu_state_dict")
    def _(original, state, settings):
        shards = {name: getattr(each, "_local_tensor", None) for name, each in state.items()}
        kept = {name: each for name, each in shards.items() if is_traceable_wrapper_subclass(each)}
        return original(state, settings) | kept


@caught("subclass.training", "plain-frozen", OUTPUT)
def only_the_first_inner_tensor_is_sent(patch):
    """The others arrive as zeros."""
    change_inputs(patch, lambda _, sent: [sent[0], *map(torch.zeros_like, sent[1:])])


@caught("subclass.stays_frozen", "", OUTPUT)
def a_move_leaves_inner_tensors_behind(patch):
    """A subclass comes to the device with zeros in its last one."""

    @patch.before(_fsdp_init, "_move_states_to_device")
    def _(parameters, *_):
        for each in filter(is_traceable_wrapper_subclass, parameters):
            if each.is_cpu:
                getattr(each, each.__tensor_flatten__()[0][-1]).zero_()


@caught("subclass.packed", "fp32", OUTPUT)
def frozen_floats_are_cleaned_as_they_are_sent(patch):
    """Arithmetic on them changes the bits of those that are not numbers."""
    change_inputs(
        patch,
        lambda param, sent: sent if param.sharded_param.requires_grad else [sent[0] * 1.0 + 0.0],
    )


@caught("subclass.packed", "uint8-bf16", "")
def mixed_precision_casts_integers(patch):
    """As it does floats."""
    patch.rewrite(FSDPParam.init_dtype_attrs, " or not self.orig_dtype.is_floating_point", "")


@caught_by("subclass.packed", "fp32", OUTPUT)
def flattening_adds_to_zeros(patch):
    """Instead of copying. A negative zero loses its sign, and a signalling NaN a bit."""

    @patch.around(FlatParamHandle, "flatten_tensors")
    def _(original, *args, **kwargs):
        return original(*args, **kwargs) + 0.0


@caught("subclass.traffic", "trainable", "the model is gathered")
def a_subclass_travels_in_full_precision_too(patch):
    """Its shard is gathered beside its compact form."""

    @patch.before(_fsdp_collectives, "foreach_all_gather")
    def _(parameters, group, *_):
        for each in filter(is_subclass, parameters):
            size = each.padded_sharded_param_size.numel()
            shard, whole = (torch.zeros(n, device=each.device) for n in (size, size * group.size()))
            torch.distributed.all_gather_into_tensor(whole, shard, group)


@caught("subclass.memory", "trainable", "after forward: each layer of")
def gathered_subclasses_are_never_freed(patch):
    """Their inner tensors keep their storage."""

    @patch.around(FSDPParam, "free_unsharded_param")
    def _(original, param):
        if not is_subclass(param):
            original(param)


@caught("subclass.streams", "trainable", "stream race")
def a_subclass_prepares_its_codes_on_a_stream_of_its_own(patch):
    """Which nothing waits for."""

    @patch.around(_fsdp_collectives, "_get_param_all_gather_inputs")
    def _(original, parameters):
        if not any(map(is_subclass, parameters)):
            return original(parameters)
        with torch.Stream(parameters[0].device):
            return original(parameters)


@caught("subclass.checkpoint", "frozen-sharded", LOADED)
def subclasses_are_not_read_from_a_checkpoint(patch):
    """Only plain shards are."""

    @patch.around(planner_helpers, "_create_read_items")
    def _(original, name, stored, target):
        inner = getattr(target, "_local_tensor", None)
        return [] if is_traceable_wrapper_subclass(inner) else original(name, stored, target)


@caught("subclass.training", "bf16-trainable", "must be gathered as Codes")
def subclasses_are_unwrapped(patch):
    """A parameter is replaced by its value before it is sharded."""

    @patch.around(FSDPParam, "_init_sharded_param")
    def _(original, param, weight, *args):
        if is_traceable_wrapper_subclass(weight):
            weight = torch.nn.Parameter(weight.detach() + 0, weight.requires_grad)
        original(param, weight, *args)
