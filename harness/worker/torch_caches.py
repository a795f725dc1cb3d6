"""Keep torch from carrying one case's meshes, graphs and threads into the next."""

from __future__ import annotations

import sys

import torch

from fsdp_conformance.harness.devices.base import Device

_RING_ATTENTION = "torch.distributed.tensor.experimental._context_parallel._attention"


def forget_meshes(device: Device) -> None:
    """DTensor takes meshes of equal layout for the same, and would hand out dead groups."""
    if "torch.distributed.tensor" not in sys.modules:
        return
    from torch.distributed.tensor import DTensor, _collective_utils, _redistribute, debug

    debug._clear_sharding_prop_cache()
    _redistribute._gen_transform_infos.cache_clear()
    _redistribute.clear_redistribute_planner_cache()
    _collective_utils.MeshTopoInfo.build_from_mesh.cache_clear()
    for member in vars(type(DTensor._op_dispatcher.sharding_propagator)).values():
        if hasattr(member, "cache_clear"):  # Releases differ in what they call it.
            member.cache_clear()
    if attention := sys.modules.get(_RING_ATTENTION):
        attention._replaced_functions.clear()
    if device.is_accelerator:
        # The first of those is one for each thread, and only a backward reaches autograd's own.
        with torch.enable_grad():
            start = torch.empty((), device=device.torch_device, requires_grad=True)
            start.register_hook(lambda _: debug._clear_sharding_prop_cache())
            start.backward()


def forget_compiled() -> None:
    """Dynamo's graphs hold their modules, and count against its limit of recompilations."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames and frames.cached_backends:
        torch.compiler.reset()


def silence_progress_bars() -> None:
    """Where tqdm is installed, Dynamo's hidden bar would leave a thread behind."""
    torch.hub.tqdm.monitor_interval = 0  # type: ignore[attr-defined]
