"""Faults in what goes into a unit and comes out, and in the ways to call it."""

import copy
from functools import partial

import torch
from planting import caught_by, modelled_on
from torch.autograd import forward_ad
from torch.distributed import fsdp
from torch.distributed.fsdp import _runtime_utils
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState
from torch.distributed.tensor import DTensor

from tinyfsdp import calls, trees

in_example = partial(caught_by, impl="tinyfsdp")
in_fsdp2 = partial(caught_by, impl="torch-fsdp2")
FREED = "illegal memory access|storage of size 0"


@in_example("call.containers", "named-tuple-cast", "a Pair has become a tuple")
def casting_makes_plain_tuples(patch):
    """A named tuple with a tensor to cast loses its class."""
    plain = "(list if isinstance(value, list) else tuple)"
    patch.rewrite(trees.map_tensors, 'getattr(value, "_make", type(value))', plain)


@in_example("call.container_classes", "own-dict-cast", "a Batch has become a dict")
def casting_makes_plain_dicts(patch):
    """So does a subclass of dict."""
    plain = "copy.copy(value) if is_record else dict(value)"
    patch.rewrite(trees.map_tensors, "copy.copy(value)", plain)


@modelled_on("https://github.com/pytorch/pytorch/issues/183943")
@in_fsdp2("call.no_arguments", "plain", "IndexError")
def the_root_expects_an_argument(patch):
    """It takes the first of the moved inputs, although there are none."""
    patch.rewrite(FSDPState._root_pre_forward, "if args or kwargs:", "if True:")


@in_fsdp2("call.keywords", "moved", "on the same device")
def keywords_are_not_moved(patch):
    """Only the positional inputs go to the device."""
    patch.rewrite(FSDPState._root_pre_forward, "kwargs = kwargs_tuple[0]", "pass")


@in_example("call.keyword_names", "usual", "KeyError: 'state'")
def a_keyword_is_taken_for_the_librarys_own(patch):
    """`state` never reaches the module."""
    patch.rewrite(calls.call, "unit.hold()", "unit.hold(); kwargs.pop('state', None)")


@in_fsdp2("call.results", "unused-plain", FREED)
def only_the_first_result_gathers_for_backward(patch):
    """If the loss does not depend on that one, the unit stays freed."""
    patch.rewrite(
        FSDPState._register_pre_backward_hook, "for t in tensors:", "for t in tensors[:1]:"
    )


@in_example("call.parameter_as_result", "itself", "wrong gradients after 0 steps")
def a_returned_parameter_is_copied_without_its_gradient(patch):
    """The copy outlives the unit's memory, but is cut off from the graph."""
    own = "{slot.padded.untyped_storage() for slot in unit.slots}"
    copied = f"lambda x: x.detach().clone() if x.untyped_storage() in {own} else x"
    plain = "forward(*args, **kwargs)"
    patch.rewrite(calls.call, plain, f"map_tensors({plain}, (lambda unit: {copied})(unit))")


@in_example("call.empty_batch", "plain", "IndexError")
def the_first_row_tells_the_dtype(patch):
    """A batch without rows has none."""

    @patch.before(calls, "call")
    def _(unit, forward, /, *args, **kwargs):
        unit.input_dtype = args[0][0].dtype


def _copied(value):
    if isinstance(value, torch.Tensor) or not hasattr(value, "__dict__"):
        return value
    value = copy.copy(value)
    vars(value).update({name: copy.copy(each) for name, each in vars(value).items()})
    return value


@in_example("call.caches", "root-plain", "the entries in the root's argument")
@in_example("call.generation", "plain", "wrong output after 0 steps")
def caches_are_copied(patch):
    """An argument of an unknown class is copied, with its lists and dicts."""

    @patch.around(calls, "call")
    def _(original, unit, forward, /, *args, **kwargs):
        kwargs = {name: _copied(each) for name, each in kwargs.items()}
        return original(unit, forward, *map(_copied, args), **kwargs)


@caught_by("call.generation_in_summon", "", "wrong output after 1 step")
def inner_wrappers_copy_caches(patch):
    """The same, in FSDP1."""

    @patch.around(_runtime_utils, "_pre_forward")
    def _(original, *given):
        args, kwargs = original(*given)
        return args, {name: _copied(each) for name, each in kwargs.items()}


@modelled_on("https://github.com/huggingface/transformers/issues/45663")
@in_example("call.mutable_arguments", "counts-root-bf16", "expected 3, got 1")
def every_container_is_rebuilt(patch):
    """Also one in which nothing is cast."""
    patch.rewrite(trees.map_tensors, "all(new[key] is item for key, item in old.items())", "False")


@in_example("call.batch_unchanged", "cast", "the caller's batch now holds torch.float16")
def casting_writes_to_the_batch(patch):
    """The caller's own dict gets the cast tensors."""
    patch.rewrite(trees.map_tensors, "copy.copy(value)", "value")


@in_example("call.written_tensors", "bf16", "wrong output after 0 steps")
def casting_always_copies(patch):
    """An input that has the right dtype is copied too."""
    patch.rewrite(calls.call, "x.to(dtype)", "x.to(dtype, copy=True)")


@in_fsdp2("call.generation_method", "plain", "is in its forward already")
def a_method_cannot_call_its_module(patch):
    """A second entry is taken for a mistake."""

    @patch.before(FSDPState, "_pre_forward")
    def _(state, *args):
        if state._training_state.name == "FORWARD":
            raise RuntimeError("the unit is in its forward already")


@in_fsdp2("call.methods", "plain", FREED)
def a_method_is_not_gathered_for_its_backward(patch):
    """Its results get no hook."""
    hooked = "return fsdp_state._post_forward(self, args, out)"
    unhooked = "fsdp_state._post_forward(self, args, None); return out"
    patch.rewrite(fsdp.register_fsdp_forward_method, hooked, unhooked)


@modelled_on("https://github.com/huggingface/peft/issues/3080")
@in_fsdp2("call.outside_unit", "never", "wrong output after 0 steps")
def a_sharded_parameter_passes_for_a_whole_one(patch):
    """Its sum is that of this rank's shard."""
    patch.replace(DTensor, "sum", lambda weight: weight.to_local().sum())


@in_fsdp2("call.inner_unit", "after-root-plain", "wrong gradients after 0 steps: b.weight")
def a_unit_outside_the_root_is_not_reduced(patch):
    """Only what runs within the root's forward counts as a part of the step."""

    @patch.before(FSDPState, "_root_pre_forward")
    def _(state, *args):
        if state._is_root is False and state._state_ctx.iter_forward_root is None:
            state._fsdp_param_group.reduce_grads = False


@in_fsdp2("wrap.joined_units", "in-order-plain", "wrong gradients|mixed torch.Tensor and DTensor")
def joined_modules_lose_their_ties(patch):
    """Only the first of them is given the whole parameter."""

    @patch.after(FSDPParamGroup, "__init__")
    def _(group, *args):
        for each in group.fsdp_params if len(group.modules) > 1 else ():
            each._module_info.shared_modules.clear()


@in_fsdp2("call.inference_mode", "later-plain", "Inference tensors cannot be saved")
def inference_mode_makes_new_buffers(patch):
    """Training then goes on with those."""

    @patch.before(FSDPParam, "init_all_gather_outputs")
    def _(parameter, *args):
        if torch.is_inference_mode_enabled():
            parameter.all_gather_outputs = []
            vars(parameter).pop("_unsharded_param", None)


@in_fsdp2("call.stopped_gradients", "no-grad-last-plain", "wrong gradients after 0 steps: a.weight")
@in_fsdp2("finetune.own_reference", "blocks-plain", "wrong gradients after 0 steps")
def the_last_forward_decides_on_reducing(patch):
    """A call without gradients turns off the reduction of one with."""

    @patch.after(FSDPParamGroup, "post_forward")
    def _(group, *args):
        group.reduce_grads = torch.is_grad_enabled()


@in_example("call.autograd_hooks", "saved-as-they-are-plain", FREED)
def hooks_on_saved_tensors_are_taken_to_copy(patch):
    """Under them a unit is not gathered for its backward."""
    hooks = "torch._C._autograd._top_saved_tensors_default_hooks(False)"
    patch.rewrite(calls.call, "and each.grad_fn:", f"and each.grad_fn and not {hooks}:")


@in_example("call.other_derivatives", "forward-mode", "'NoneType' object has no attribute")
def tangents_are_dropped(patch):
    """A unit gets only the value of a dual tensor."""

    @patch.around(calls, "call")
    def _(original, unit, forward, x, /, **kwargs):
        return original(unit, forward, forward_ad.unpack_dual(x).primal, **kwargs)


@in_example("call.retained_graph", "plain", FREED)
def a_call_is_gathered_for_one_backward_only(patch):
    """The flag that it has begun is never cleared."""
    patch.rewrite(calls._Backward._finish, "self._begun = False", "pass")
