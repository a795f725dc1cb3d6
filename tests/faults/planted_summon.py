"""Faults in `summon_full_params`."""

from contextlib import contextmanager, nullcontext

import torch
from planting import caught_by, modelled_on, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _runtime_utils, _unshard_param_utils
from torch.distributed.fsdp._common_utils import TrainingState
from torch.distributed.fsdp._flat_param import FlatParamHandle


def change_arguments(patch, change):
    @patch.around(FSDP, "summon_full_params")
    def _(original, module, **arguments):
        return original(module, **(arguments | change(module, **arguments)))


def inside_summon(patch, act):
    """Call `act(units)` once the parameters are whole."""

    @patch.around(FSDP, "summon_full_params")
    @contextmanager
    def _(original, module, **arguments):
        with original(module, **arguments):
            act(FSDP.fsdp_modules(module))
            yield


@caught_by("summon.values", "mixed-offload-trained", r"head\.bias: 1 of 3 elements differ")
@caught_by("summon.inner_first", "", r"head\.bias: 1 of 3 elements differ")
@caught_by("summon.names", "prefixed-recurse", r"head\.bias: 1 of 3 elements differ")
def last_summoned_element_is_off(patch):
    """On the last rank, the last element of the last unit is off by a millionth."""
    inside_summon(patch, lambda units: on_last_rank() and units[-1]._flat_param.data[-1].add_(1e-6))


@caught_by("summon.destination", "everywhere-mixed", "in the summon.*elements differ")
def summon_rounds_to_low_precision(patch):
    """Under mixed precision the summoned values have the right dtype, but were rounded."""

    def round_all(units):
        for unit in units:
            if dtype := unit.mixed_precision.param_dtype:
                unit._flat_param.data.copy_(unit._flat_param.data.to(dtype))

    inside_summon(patch, round_all)


@caught_by("summon.scope", "inner-shallow", "unit 'inner.core' must keep its shard of 18")
def summon_always_recurses(patch):
    """`recurse=False` is dropped."""
    change_arguments(patch, lambda module, **_: {"recurse": True})


@caught_by("summon.destination", "rank0-tocpu-offload", "rank 0 only.*must keep its shard")
def rank0_only_is_dropped_with_offload(patch):
    """Together with `offload_to_cpu`, `rank0_only` gathers on every rank."""
    change_arguments(
        patch, lambda module, **a: {"rank0_only": False} if a["offload_to_cpu"] else {}
    )


@caught_by("summon.destination", "tocpu-mixed", "summoned parameters must have device cpu")
def offload_to_cpu_is_dropped_with_mixed_precision(patch):
    """Under mixed precision the whole parameters stay on the device."""
    change_arguments(
        patch,
        lambda unit, **_: {"offload_to_cpu": False} if unit.mixed_precision.param_dtype else {},
    )


@caught_by("summon.busy_device", "rank0-plain", "in the summon.*elements differ")
def summon_overtakes_the_step(patch):
    """The gather reads the shards as they were before the optimizer's step."""
    stale = {}

    @patch.after(_runtime_utils, "_post_backward_final_callback")
    def _(state, module):
        stale.update({each: each.flat_param.detach().clone() for each in state._all_handles})

    @patch.around(FSDP, "summon_full_params")
    @contextmanager
    def _(original, module, **arguments):
        fresh = {handle: handle.flat_param.detach().clone() for handle in stale}
        for handle, shard in stale.items():
            handle.flat_param.data.copy_(shard)
        with original(module, **arguments):
            yield
        for handle, shard in fresh.items():
            handle.flat_param.data.copy_(shard)


@caught_by("summon.writeback", "innermost-mixed-trained", r"inner\.core\.\w+: 1 of|wrong output")
@caught_by("summon.writeback_from_cpu", "offload", "wrong state.*1 of")
def writeback_misses_an_element(patch):
    """The last rank does not write back the first element of its shards of inner units."""

    @patch.around(_unshard_param_utils, "_writeback_to_local_shard")
    def _(original, handle, writeback_grad):
        first = handle.flat_param._local_shard[0].clone()
        original(handle, writeback_grad)
        if on_last_rank() and not hasattr(handle._fully_sharded_module, "stem"):
            handle.flat_param._local_shard[0] = first


@caught_by("summon.discard", "inner-offload-fresh", "wrong output after 0 steps")
@caught_by("summon.discard_on_one_rank", "outer-offload", "wrong state after 0 steps")
def offloaded_edits_are_always_kept(patch):
    """Under CPU offload, `writeback=False` is dropped."""
    change_arguments(
        patch, lambda unit, **_: {"writeback": True} if unit.cpu_offload.offload_params else {}
    )


@caught_by("summon.rank0_writeback_refused", "recurse", "SUMMON_RANK0_WRITEBACK.*got no error")
def rank0_writeback_is_accepted(patch):
    """The arguments are not checked."""
    patch.skip(_unshard_param_utils, "_validate_unshard_params_args")


@caught_by("summon.in_forward_refused", "inner", "SUMMON_IN_FORWARD.*got no error")
@caught_by("summon.in_backward_refused", "outer", "SUMMON_IN_BACKWARD.*got no error")
def summon_during_a_step_does_nothing(patch):
    """The context is entered, and nothing is gathered."""

    @patch.around(FSDP, "summon_full_params")
    def _(original, module, **arguments):
        busy = module.training_state == TrainingState.FORWARD_BACKWARD
        return nullcontext() if busy else original(module, **arguments)


@caught_by("summon.exception_reshards", "discard-plain", "must keep its shard of 25 elements")
def exception_skips_resharding(patch):
    """The context is left only when its block ends well."""
    abandoned = []

    @patch.around(FSDP, "summon_full_params")
    @contextmanager
    def _(original, module, **arguments):
        abandoned.append(original(module, **arguments))
        abandoned[-1].__enter__()
        yield
        abandoned.pop().__exit__(None, None, None)


@caught_by("summon.resting_state", "plain", "wrong modules are gathered after forward")
def inner_units_stay_gathered(patch):
    """No unit is freed after forward."""

    @patch.around(_runtime_utils, "_post_forward_reshard")
    def _(original, state, handle):
        _runtime_utils._reshard(state, handle, False)


@caught_by("summon.keeps_state", "before-backward-everywhere-plain", "freed a gathered unit")
def summon_frees_the_gathered_root(patch):
    """A summon frees all that it touches, and backward gathers it again."""

    @patch.around(FSDP, "summon_full_params")
    @contextmanager
    def _(original, module, **arguments):
        with original(module, **arguments):
            yield
        module._handle._free_unsharded_flat_param()


@caught_by("summon.keeps_state", "after-backward-rank0-mixed", r"holds \d+ bytes more")
def summon_keeps_a_hidden_copy(patch):
    """The full-precision copy is never freed, and no module refers to it."""

    @patch.around(FlatParamHandle, "_free_unsharded_flat_param")
    def _(original, handle):
        if not handle._force_full_precision:
            original(handle)


@caught_by("summon.names", "bare-recurse", "named_buffers must list")
def buffer_names_keep_the_wrapper(patch):
    """Buffers are listed under the wrappers' own paths."""
    patch.around(FSDP, "named_buffers")(
        lambda original, unit, *args, **kwargs: torch.nn.Module.named_buffers(unit, *args, **kwargs)
    )


@caught_by("summon.names_on_root", "prefixed-recurse", "named_parameters must list")
def parameter_names_lose_the_prefix(patch):
    """`prefix` is dropped."""

    @patch.around(FSDP, "named_parameters")
    def _(original, unit, prefix="", **kwargs):
        return original(unit, **kwargs)


@caught_by("summon.shards_divide", "plain-fresh", "hold more than its 49 elements")
@caught_by("summon.flat_shard", "mixed", "the shard has 121 elements, not 61")
def nothing_is_sharded(patch):
    """Every rank keeps the whole model, which trains as well as ever."""

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, **arguments):
        strategy = torch.distributed.fsdp.ShardingStrategy.NO_SHARD
        original(unit, module, sharding_strategy=strategy, **arguments)


@modelled_on("https://github.com/pytorch/pytorch/issues/83076")
@caught_by("memory.summon_offload", "", "the device holds")
def offloaded_summon_also_stays_on_the_device(patch):
    """With `offload_to_cpu`, the gathered parameters are copied, and not moved."""

    @patch.around(FlatParamHandle, "to_cpu")
    @contextmanager
    def _(original, handle):
        on_device = handle.flat_param.detach().clone()
        with original(handle):
            yield
        del on_device
