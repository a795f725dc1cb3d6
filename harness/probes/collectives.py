"""Log every collective that a rank issues, on any backend.

The log sits on the `c10d::` operators, which Python and C++ callers both pass through. It looks
at shapes only, and issues nothing, so the library's streams see no difference.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from fsdp_conformance.harness.devices.base import Device
from fsdp_conformance.harness.protocol.collective import Collective

SIDE_GROUP = "harness"
"""The name under which the harness's own group is logged."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLUMBING = (
    __file__,
    *(
        _TORCH + name
        for name in ("_ops.py", "distributed/distributed_c10d.py", "distributed/c10d_logger.py")
    ),
    _TORCH + "_dynamo/eval_frame.py",
)


@dataclass(frozen=True)
class _Operator:
    op: str
    whole: int | None
    """The argument that holds the whole payload."""
    per_rank: bool = False
    """That argument is only this rank's equal part."""


_OPERATORS = {
    "allreduce_": _Operator("all_reduce", 0),
    "allreduce_coalesced_": _Operator("all_reduce", 0),
    "allgather_": _Operator("all_gather", 0),
    "_allgather_base_": _Operator("all_gather", 0),
    "allgather_coalesced_": _Operator("all_gather", 0),
    "allgather_into_tensor_coalesced_": _Operator("all_gather", 0),
    "reduce_scatter_": _Operator("reduce_scatter", 1),
    "_reduce_scatter_base_": _Operator("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": _Operator("reduce_scatter", 1),
    "broadcast_": _Operator("broadcast", 0),
    "reduce_": _Operator("reduce", 0),
    "gather_": _Operator("gather", 1, per_rank=True),
    "scatter_": _Operator("scatter", 0, per_rank=True),
    "alltoall_": _Operator("all_to_all", 1),
    "alltoall_base_": _Operator("all_to_all", 1),
    "barrier": _Operator("barrier", None),
    "monitored_barrier_": _Operator("monitored_barrier", None),
    "send": _Operator("send", 0),
    "recv_": _Operator("recv", 0),
    "recv_any_source_": _Operator("recv_any", 0),
}


@dataclass(frozen=True)
class _Guard:
    device: Device
    backend: str
    cannot_run: Callable[[str], NoReturn]


_CREATIONS = ("new_group", "split_group")
_guards: list[_Guard] = []
_listeners: list[Callable[[Collective], None]] = []
_groups: dict[str, tuple[str, tuple[int, ...]]] = {}
_libraries: list[torch.library.Library] = []


def install() -> None:
    """Hook the operators and group creation. Call it once in a process."""
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    for name, operator in _OPERATORS.items():
        kernel = _kernel(name, operator)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    create = distributed_c10d._new_group_with_tag

    @functools.wraps(create)
    def logged_create(ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        if _listeners and not kwargs.get("use_local_synchronization"):
            name, everyone = _identify(distributed_c10d._get_default_group())
            members = f"ranks {sorted(everyone if ranks is None else ranks)}"
            _tell(Collective(name, everyone, "new_group", 0, "", 0, members, _call_site()))
        return create(ranks, *args, **kwargs)

    distributed_c10d._new_group_with_tag = logged_create
    split = distributed_c10d.split_group

    @functools.wraps(split)
    def logged_split(parent_pg: Any = None, split_ranks: Any = None, *args: Any, **kw: Any) -> Any:
        default = distributed_c10d._get_default_group()
        if _guards and not default.bound_device_id:
            _guards[0].cannot_run("split_group needs a default group that is bound to a device")
        name, members = _identify(parent_pg or default)
        _tell(Collective(name, members, "split_group", 0, "", 0, str(split_ranks), _call_site()))
        return split(parent_pg, split_ranks, *args, **kw)

    for module in (dist, distributed_c10d, device_mesh):
        vars(module)["split_group"] = logged_split


def guard(device: Device, backend: str, cannot_run: Callable[[str], NoReturn]) -> None:
    """From now on, call `cannot_run` in place of what the run's own backend lacks."""
    _guards.append(_Guard(device, backend, cannot_run))


def listen(listener: Callable[[Collective], None], side_group: dist.ProcessGroup) -> None:
    """Send every collective from now on to `listener`."""
    _groups[side_group.group_name] = (SIDE_GROUP, _identify(side_group)[1])
    _listeners.append(listener)


def forget(group: dist.ProcessGroup) -> None:
    _groups.pop(group.group_name, None)


@contextmanager
def before_collectives(listener: Callable[[Collective], None]) -> Iterator[None]:
    """Call `listener` before each collective of a block, leaving out the harness's own."""

    def tell(collective: Collective) -> None:
        if collective.group != SIDE_GROUP and collective.op not in _CREATIONS:
            listener(collective)

    _listeners.append(tell)
    try:
        yield
    finally:
        _listeners.remove(tell)


@contextmanager
def record_collectives() -> Iterator[list[Collective]]:
    """Collect this rank's collectives during a block, leaving out the harness's own."""
    seen: list[Collective] = []
    with before_collectives(seen.append):
        yield seen


def _kernel(name: str, operator: _Operator) -> Callable[..., Any]:
    overload = getattr(torch.ops.c10d, name).default
    names = [argument.name for argument in overload._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _guards and operator.whole is not None:
            _require_operator(_guards[0], name, args[operator.whole])
        if _listeners:
            _tell(_describe(operator, args, dict(zip(names, args, strict=False))))
        return overload.redispatch(keys & below, *args, **kwargs)

    untraced: Callable[..., Any] = torch.compiler.disable(kernel)
    return untraced


def _require_operator(guard: _Guard, name: str, payload: Any) -> None:
    backend, device = guard.backend, guard.device.torch_device.type
    missing = name in guard.device.missing_operators(backend)
    if missing and any(each.device.type == device for each in _flatten(payload)):
        guard.cannot_run(f"{backend} has no {name.strip('_')} for tensors on {device}")


def _tell(collective: Collective) -> None:
    for listener in _listeners:
        listener(collective)


def _describe(operator: _Operator, args: tuple[Any, ...], named: dict[str, Any]) -> Collective:
    process_group = dist.ProcessGroup.unbox(named["process_group"])
    group, ranks = _identify(process_group)
    tensors = [] if operator.whole is None else _flatten(args[operator.whole])
    parts = len(ranks) if operator.per_rank else 1
    detail = f"root {named['root_rank']}" if "root_rank" in named else ""
    if operator.op == "all_to_all":
        detail = "uneven"
    elif ranks and "dst" in named:
        ranks, detail = (dist.get_rank(), ranks[named["dst"]]), f"tag {named['tag']}"
    elif ranks and "src" in named:
        ranks, detail = (ranks[named["src"]], dist.get_rank()), f"tag {named['tag']}"
    return Collective(
        f"{group} {detail}" if "tag" in named and detail else group,
        ranks,
        operator.op,
        parts * sum(tensor.numel() for tensor in tensors),
        str(tensors[0].dtype).removeprefix("torch.") if tensors else "",
        parts * sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        detail,
        _call_site(),
    )


def _identify(group: dist.ProcessGroup) -> tuple[str, tuple[int, ...]]:
    try:
        name = group.group_name
        if name not in _groups:
            _groups[name] = (name, tuple(dist.get_process_group_ranks(group)))
    except (KeyError, RuntimeError, ValueError):
        return "unregistered", ()  # Made behind torch.distributed's back: its ranks are unknown.
    return _groups[name]


def _flatten(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for item in value for tensor in _flatten(item)]


def _call_site() -> str:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename in _PLUMBING:
        frame = frame.f_back
    caller = frame
    while frame and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    places = [caller] if frame is caller else [caller, frame]
    return (
        ", from ".join(
            f"{each.f_code.co_filename.rpartition(os.sep)[2]}:{each.f_lineno} "
            f"in {each.f_code.co_name}"
            for each in places
            if each
        )
        or "native code"
    )
