"""Faults with what modules hold, and with what is done to them once they are sharded."""

import torch
from planted_call import in_example, in_fsdp2
from planting import caught_by, modelled_on
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, _runtime_utils
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

from fsdp_conformance.harness import ShardedModule
from tinyfsdp import ShardedModel, calls, layout
from tinyfsdp.unit import Unit


@in_example("module.tensors", "growing-plain", "wrong output after 1 step")
@in_example("module.layers", "spectral-norm-plain", "wrong (output|state) after")
def forward_works_on_copies_of_the_buffers(patch):
    """What it does to them is dropped afterwards."""

    @patch.around(calls, "call")
    def _(original, unit, forward, /, *args, **kwargs):
        kept = {module: dict(module._buffers) for module in forward.__self__.modules()}
        for module, buffers in kept.items():
            module._buffers.update({name: each.clone() for name, each in buffers.items()})
        output = original(unit, forward, *args, **kwargs)
        for module, buffers in kept.items():
            module._buffers.update(buffers)
        return output


@in_example("module.unusual_parameters", "transposed-plain", "wrong output after 0 steps")
def parameters_are_cut_in_the_order_of_their_memory(patch):
    """They are put together again as if they had been contiguous."""
    in_memory = "whole.detach().as_strided([whole.numel()], [1])"
    plain = "whole.detach().flatten()"
    patch.rewrite(
        layout.rows, plain, f"{in_memory} if isinstance(whole, nn.Parameter) else {plain}"
    )


@in_fsdp2("module.integer_parameters", "bf16", "wrong output after 0 steps")
def integer_parameters_are_cast(patch):
    """Mixed precision takes them for floats."""
    patch.rewrite(FSDPParam.init_dtype_attrs, " or not self.orig_dtype.is_floating_point", "")


@in_example("module.double", "", "wrong values after a step in float64")
def gradients_pass_through_fp32(patch):
    """It is taken for the widest dtype."""
    patch.rewrite(layout.average, "mine.to(dtype)", "mine.float().to(dtype)")


@in_example("module.randomness", "direct-plain", "draw 0 of step 1")
def a_unit_rewinds_the_generator(patch):
    """So every step draws the same masks."""

    @patch.around(calls, "call")
    def _(original, unit, /, *args, **kwargs):
        device = torch.get_device_module(unit.shared.device)
        state, outermost = device.get_rng_state(), not unit.shared.holds
        output = original(unit, *args, **kwargs)
        if outermost:
            device.set_rng_state(state)
        return output


@in_fsdp2("module.hooks", "backward-before-sharding-plain", "wrong input gradient")
def sharding_drops_backward_hooks(patch):
    """They are taken for those of an earlier sharding."""

    @patch.after(FSDPState, "init")
    def _(state, modules, *args):
        modules[0]._backward_pre_hooks.clear()


@in_example("module.parameter_hooks", "", "wrong gradients after 0 steps: head.weight")
def only_the_roots_parameters_keep_their_hooks(patch):
    """The root's are carried over to their shards, and those of inner units are not."""

    @patch.around(Unit, "_take")
    def _(original, unit, whole, places):
        slot = original(unit, whole, places)
        slot.shard.hooks = list((whole._backward_hooks or {}).values())
        return slot

    @patch.around(Unit, "reduce")
    def _(original, unit, shards, grads):
        grads = list(grads)
        for index, shard in enumerate(shards if not unit.shared.holds else ()):
            for hook in shard.hooks:
                grads[index] = hook(grads[index])
        original(unit, shards, grads)


@in_example("module.state_hooks", "extra-state", "the extra state must be")
def extra_state_is_not_loaded(patch):
    """Each module keeps its own."""
    own = '{n: v for n, v in self.module.state_dict().items() if n.endswith("_extra_state")}'
    patch.rewrite(ShardedModel.load_state_dict, "dict(state)", f"dict(state) | {own}")


@modelled_on("https://github.com/huggingface/accelerate/issues/3979")
@in_example("module.conversion", "up-fresh", "expected 0.99975586, got 1")
def gathering_keeps_the_dtype_of_sharding(patch):
    """After `float()`, forward still sees bf16."""
    patch.rewrite(Unit.hold, "slot.padded = self._room_for(slot.shard)", "pass")


@in_fsdp2("module.moves", "and-back-between-steps-plain", "wrong output after 2 steps")
def gathering_reads_the_shards_from_before_a_move(patch):
    """The optimizer steps the moved ones."""
    patch.rewrite(FSDPModule._apply, "fsdp_param.reset_sharded_param()", "pass")


@in_fsdp2("module.moves", "and-back-after-evaluation-plain", "_local_tensor")
def a_move_meets_the_gathered_root(patch):
    """The root is still whole after an evaluation, and its shards are not what is moved."""
    patch.rewrite(FSDPModule._apply, "self.reshard()", "pass")


@in_example("module.edits", "data-trained-bf16", "wrong output after 1 step")
@in_example("optim.averaged_weights", "bf16", "wrong output after 0 steps")
def only_a_step_refreshes_the_cast_shards(patch):
    """Under mixed precision, gathers read a copy that is made at the start and after each step."""

    def refresh(sharded):
        for unit in sharded.model.units.values():
            dtype = unit.shared.param_dtype
            unit.cast = [each.detach().to(dtype) for each in unit.shards] if dtype else unit.shards

    patch.after(ShardedModule, "rebuild_optimizer")(refresh)
    patch.after(ShardedModule, "step")(refresh)
    patch.rewrite(Unit._gather, "gather(self.shards,", "gather(self.cast,")


@in_fsdp2("module.replaced_parameters", "assign-trained", "wrong output|wrong gradients")
def assigned_parameters_are_not_taken_up(patch):
    """No hook looks at the parameters after a load."""

    @patch.after(FSDPParam, "__init__")
    def _(parameter, *args):
        parameter._post_load_hook_handle.remove()


@in_example("module.copies", "fresh", "RuntimeError")
def a_copy_shares_the_units(patch):
    """They gather into the original's modules, so the copy computes with its shards."""
    patch.replace(Unit, "__deepcopy__", lambda unit, memo: unit)


@caught_by("module.members", "", "wrong output after 0 steps")
def forward_hands_the_roots_mode_down(patch):
    """A part that was put into evaluation mode trains again."""

    @patch.before(_runtime_utils, "_root_pre_forward")
    def _(state, module, *args):
        module.train(module.training)


@in_fsdp2("train.decoder", "untied-fp32-stored", "wrong output after 0 steps")
@in_fsdp2("state.resume_decoder", "sharded", "wrong output after 0 steps")
def unsaved_buffers_are_emptied(patch):
    """Only what a state dict has is carried to the device, so rotary positions are lost."""

    @patch.after(FSDPState, "init")
    def _(state, modules, *args):
        for module in modules[0].modules():
            for name in module._non_persistent_buffers_set:
                module.get_buffer(name).zero_()


@caught_by("module.apply", "fresh-plain", "wrong output after 0 steps")
def apply_does_not_write_back(patch):
    """The function works on whole parameters, which are then dropped."""
    patch.rewrite(FullyShardedDataParallel.apply, "writeback=True", "writeback=False")


@modelled_on("https://github.com/pytorch/pytorch/pull/194434")
@in_example("module.gradient_dtype", "w2", "wrong step on gradients that add up to 1")
def shards_forget_the_dtype_of_their_gradients(patch):
    """They have their own."""
    patch.rewrite(Unit._take, "shard.grad_dtype = whole.grad_dtype", "pass")
