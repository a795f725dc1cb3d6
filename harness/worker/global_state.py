"""Notice what a failed case has left in Python's global state.

Code that an exception cuts short may never clear a flag, pop a stack or undo a patch.
"""

from __future__ import annotations

import functools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

_TOOLS = sys.stdlib_module_names | {
    *("__main__", "_pytest", "pytest", "pluggy", "xdist", "expecttest", "hypothesis"),
    *("torch", "numpy", "sympy", "mpmath"),
}
"""These keep caches that change all the time. Only their functions are watched."""
_RESET_BY_HARNESS = (
    "fsdp_conformance.harness",
    "torch.distributed.distributed_c10d",
    "torch.distributed.tensor",
)
_CONTAINERS: tuple[Any, ...] = (list, dict, set, deque)
_FUNCTIONS = (FunctionType, BuiltinFunctionType)
_VALUES = (int, float, str, bytes)

_State = dict[str, object]


class GlobalState:
    """What each module's names are bound to.

    For a module that may be a library's, also the attributes of its classes and objects, and the
    sizes of the containers among all these.
    """

    def __init__(self) -> None:
        self._modules: dict[str, _State] = {}
        self.add_new_modules()

    def add_new_modules(self) -> None:
        for name, module in _modules():
            if name not in self._modules:
                self._modules[name] = _state(name, module)

    def change(self) -> str:
        """The name of something that is not known to be as it was, if there is one."""
        for name, module in _modules():
            if _is_tool(name):
                before, now = self._modules.get(name, {}), _namespace(module)
                keys = list(before)
            elif name in self._modules:
                before, now = self._modules[name], _state(name, module)
                keys = list(before | now)
            else:
                return name
            for key in keys:
                if not _same(before.get(key), now.get(key)):
                    return f"{name}.{key}"
        return ""


def _modules() -> Iterator[tuple[str, ModuleType]]:
    modules = list(sys.modules.items())
    return ((name, each) for name, each in modules if issubclass(type(each), ModuleType))


def _namespace(owner: object) -> Mapping[str, Any]:
    """Without waking a lazy module or a proxy, which could do anything."""
    try:
        namespace: Mapping[str, Any] = object.__getattribute__(owner, "__dict__")
    except Exception:
        return {}
    return namespace


@functools.cache
def _is_tool(name: str) -> bool:
    if name.startswith(_RESET_BY_HARNESS):
        return True
    return name.partition(".")[0] in _TOOLS and not name.startswith("torch.distributed.")


def _state(name: str, module: ModuleType) -> _State:
    if _is_tool(name):
        return {key: each for key, each in _namespace(module).items() if type(each) in _FUNCTIONS}
    state = _members("", _namespace(module))
    for key, value in list(state.items()):
        kind = value if issubclass(type(value), type) else type(value)
        if not _is_tool(str(getattr(kind, "__module__", "builtins"))):
            state |= _members(f"{key}.", _namespace(value))
    return state


def _members(prefix: str, namespace: Mapping[str, Any]) -> _State:
    state: _State = {}
    for key, value in list(namespace.items()):
        # Python itself adds the former as it goes, and an import adds the latter.
        if not (str(key).startswith("__") or issubclass(type(value), ModuleType)):
            state[f"{prefix}{key}"] = value
            for kind in _CONTAINERS:
                if issubclass(type(value), kind):
                    state[f"{prefix}{key}.size"] = kind.__len__(value)
    return state


def _same(before: object, now: object) -> bool:
    return before is now or (type(before) is type(now) in _VALUES and before == now)
