"""The catalogue of quiet faults in sharding libraries, and the tools to plant them.

To add faults, write a file `planted_<area>.py` beside this one. In it, each function under
`caught_by` is a fault: it takes a `Patcher`, and its docstring says what goes wrong.
"""

import functools
import importlib
import inspect
import os
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist


@dataclass(frozen=True)
class Aim:
    """One case that a fault must fail."""

    plant: object
    clause: str
    case: str
    """A part of what the case's id has in brackets. The first default case with it runs."""
    message: str
    """A regular expression that the failure must match."""
    impl: str

    @property
    def fault(self):
        return self.plant.__name__

    def fits(self, case_id):
        clause, _, parameters = case_id.partition("[")
        return clause == self.clause and self.case in parameters


_aims = []
_LIBRARIES = ("torch.distributed.fsdp", "torch.distributed.checkpoint", "tinyfsdp", "accelerate")


def caught_by(clause, case, message, impl="torch"):
    def register(plant):
        _aims.append(Aim(plant, clause, case, message, impl))
        return plant

    return register


def modelled_on(link):
    """The bug report or fix of a sharding library in which the same thing went wrong."""

    def note(plant):
        plant.link = link
        return plant

    return note


@functools.cache
def aims():
    """All aims, or those of the areas listed in FSDP_FAULT_AREAS. `extended` must be listed."""
    for area in os.environ.get("FSDP_FAULT_AREAS", "*").split(","):
        for path in sorted(Path(__file__).parent.glob(f"planted_{area}.py")):
            if area != "*" or path.stem != "planted_extended":
                importlib.import_module(path.stem)
    return tuple(_aims)


def faults(impl=None):
    """The faults by name: all, or those planted in one implementation."""
    return {aim.fault: aim.plant for aim in aims() if impl in (None, aim.impl)}


def link_of(plant):
    return getattr(plant, "link", None)


def on_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class Patcher:
    """Decorators that change one of FSDP's functions or methods until `monkeypatch` is undone."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._sources = {}

    def around(self, owner, name):
        """Call the decorated function in its place, with the original as the first argument."""

        def install(replacement):
            original = getattr(owner, name)

            def patched(*args, **kwargs):
                return replacement(original, *args, **kwargs)

            if isinstance(owner, type):
                static = isinstance(vars(owner).get(name), staticmethod)
                self._monkeypatch.setattr(owner, name, staticmethod(patched) if static else patched)
                return
            # FSDP's modules import each other's functions by name.
            for title, module in list(sys.modules.items()):
                if title.startswith(_LIBRARIES) and vars(module).get(name) is original:
                    self._monkeypatch.setattr(module, name, patched)

        return install

    def before(self, owner, name):
        """Call the decorated function first, with the same arguments."""

        def install(extra):
            @self.around(owner, name)
            def _(original, *args, **kwargs):
                extra(*args, **kwargs)
                return original(*args, **kwargs)

        return install

    def after(self, owner, name):
        """Call the decorated function afterwards, with the same arguments."""

        def install(extra):
            @self.around(owner, name)
            def _(original, *args, **kwargs):
                result = original(*args, **kwargs)
                extra(*args, **kwargs)
                return result

        return install

    def rewrite(self, function, old, new):
        """Change the one place in a function's source that reads `old`."""
        function = inspect.unwrap(function)
        source = self._sources.get(function) or inspect.getsource(function)
        assert source.count(old) == 1, f"{function.__name__} has {source.count(old)} of {old!r}"
        name = function.__name__
        cells = ", ".join(function.__code__.co_freevars)
        self._sources[function] = source.replace(old, new)
        indented = textwrap.indent(textwrap.dedent(self._sources[function]), " ")
        outer = f"def outer({cells}):\n global {name}\n{indented}"
        code = compile(outer, f"<rewritten {name}>", "exec")
        for wanted in ("outer", name):
            (code,) = [each for each in code.co_consts if getattr(each, "co_name", "") == wanted]
        self._monkeypatch.setattr(function, "__code__", code)

    def replace(self, owner, name, value):
        self._monkeypatch.setattr(owner, name, value)

    def skip(self, owner, name):
        self.around(owner, name)(lambda original, *args, **kwargs: None)
