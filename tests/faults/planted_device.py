"""Faults in placing modules and inputs on devices."""

import torch
from planting import caught_by, on_last_rank
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import _init_utils, _runtime_utils


def current_device():
    kind = torch.accelerator.current_accelerator().type
    return torch.device(kind, torch.accelerator.current_device_index())


@caught_by("device.id_moves_module", "index-from-cpu-nested", "buffers must have device sim")
@caught_by("device.without_parameters", "device-id", "buffers must have device sim")
def last_buffer_is_moved_late(patch):
    """`device_id` misses each unit's last buffer, which the first forward then moves."""

    @patch.around(_init_utils, "_move_states_to_device")
    def _(original, parameters, buffers, device):
        original(parameters, buffers[:-1] if on_last_rank() else buffers, device)


@caught_by("device.id_beats_current", "index", "the shards must have device sim")
def device_id_means_the_current_device(patch):
    """The index in `device_id` is not read."""

    @patch.around(_init_utils, "_get_device_from_device_id")
    def _(original, *args):
        return original(*args) and current_device()


@caught_by("device.id_with_options", "mixed-offload", "the shards must have device cpu")
def offload_is_dropped_with_mixed_precision(patch):
    """Shards stay on the device."""

    @patch.around(FSDP, "__init__")
    def _(original, unit, module, **arguments):
        if "mixed_precision" in arguments:
            arguments.pop("cpu_offload", None)
        original(unit, module, **arguments)


@caught_by("device.id_without_index", "from-cpu-single", "the shards must have device sim:1")
def missing_index_means_zero(patch):
    """A device without an index is taken for the first one."""

    @patch.around(_init_utils, "_get_device_from_device_id")
    def _(original, device_id, *args):
        device = original(device_id, *args)
        return torch.device(device.type, 0) if device_id == torch.device(device.type) else device


@caught_by("device.id_without_index", "already-there", "DEVICE_WITHOUT_INDEX.*no warning")
def missing_index_is_silent(patch):
    """The current device is used without a word."""
    patch.around(_init_utils, "_get_device_from_device_id")(lambda *_: current_device())


@caught_by("device.stays_on_cpu", "device-inputs", "MODULE_ON_CPU.*no warning")
def cpu_module_is_silent(patch):
    """There is no warning about a module on the CPU."""
    patch.skip(_init_utils, "_warn_cpu_init")


@caught_by("device.stays_on_cpu", "cpu-inputs-nested", "the shards must have device cpu")
def cpu_module_is_moved_unasked(patch):
    """After the warning, the module is moved all the same."""

    @patch.after(_init_utils, "_move_module_to_device")
    def _(module, *args):
        module.to(current_device())


@caught_by("device.moves_inputs", "keyword", "wrong input gradient.*missing")
def moved_keyword_is_detached(patch):
    """Moving a keyword argument cuts it from the graph."""

    @patch.around(_runtime_utils, "_to_kwargs")
    def _(original, args, kwargs, *rest):
        cut = {k: v.detach() if torch.is_tensor(v) and v.is_cpu else v for k, v in kwargs.items()}
        return original(args, cut, *rest)


@caught_by("device.conflict_refused", "no-parameters-index-last", "DEVICE_CONFLICT.*got no error")
def conflict_is_checked_on_rank0_only(patch):
    """Other ranks accept any `device_id`."""

    @patch.around(_init_utils, "_get_compute_device")
    def _(original, module, ignored, device_id, rank, handle):
        return original(module, ignored, None if rank else device_id, rank, handle)
