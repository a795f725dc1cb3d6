"""What `torch.compile` needs of a device, short of inductor's code generation."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._prims import rng_prims

from . import _device_module

_libraries: list[torch.library.Library] = []


def register() -> None:
    from torch._dynamo import trace_rules  # Slow to import, and a build does not need it.

    trace_rules.add(_device_module.__name__)  # Dynamo leaves `torch.cuda` alone too.
    _replay_random_operators()
    _define_kernel_launch()
    # Inductor's cache on disk knows nothing of the code that generates its calls here.
    source = Path(__file__).with_name("_inductor.py").read_bytes()
    torch.compiler.config.cache_key_tag += f"sim-{hashlib.sha256(source).hexdigest()[:16]}"


def _is_on_sim(args: Any, kwargs: Any) -> bool:
    devices = [each.device for each in args if isinstance(each, torch.Tensor)]
    return torch.device(kwargs.get("device") or next(iter(devices), "cpu")).type == "sim"


def _replay_random_operators() -> None:
    """Let a compiled checkpoint draw the same numbers again. torch has a closed table of devices
    for that, so tracing is told that this is the CPU, and only a real call comes here."""
    usual_device: Callable[[Any, Any], str | None] = rng_prims.get_device

    def traced_device(args: Any, kwargs: Any) -> str | None:
        return "cpu" if _is_on_sim(args, kwargs) else usual_device(args, kwargs)

    def run_and_save(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return _device_module.get_rng_state(), op(*args, **kwargs)

    def run_with(state: torch.Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        current = _device_module.get_rng_state()
        _device_module.set_rng_state(state.cpu())
        try:
            return op(*args, **kwargs)
        finally:
            _device_module.set_rng_state(current)

    def divert(operator: Any, on_sim: Callable[..., Any], leading: int) -> None:
        key = torch._C.DispatchKey.BackendSelect
        elsewhere = operator.py_kernels.pop(key)

        def select(*args: Any, **kwargs: Any) -> Any:
            chosen = on_sim if _is_on_sim(args[leading:], kwargs) else elsewhere
            return chosen(*args, **kwargs)

        operator.py_impl(key)(select)

    rng_prims.get_device = traced_device
    divert(rng_prims.run_and_save_rng_state, run_and_save, leading=1)
    divert(rng_prims.run_with_rng_state, run_with, leading=2)
    # DTensor's own operator would take that answer for the truth. The releases of torch that call
    # it for any accelerator have one kernel for all, which they register for CUDA.
    if distributed := getattr(rng_prims, "run_dtensor_rng_op", None):
        divert(distributed, distributed.py_kernels[torch._C.DispatchKey.CUDA], leading=3)


def _define_kernel_launch() -> None:
    """An operator that does nothing. As for any other, its tensors are checked for freed storage,
    and the race checker notes their use."""
    library = torch.library.Library("fsdp_sim", "FRAGMENT")
    library.define("compiled_kernel(Tensor[] reads, Tensor(a!)[] writes) -> ()")
    library.impl("compiled_kernel", lambda reads, writes: None, "CPU")
    _libraries.append(library)
