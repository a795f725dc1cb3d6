"""The ranks' side: before each case, swap in the library that the order file describes."""

import ast
import functools
import json
import os
import sys
import types
from pathlib import Path

import pytest
from mutants import MODULES, original

import tinyfsdp

ORDER = "FSDP_MUTANT_ORDER"
"""Names a file of changed sources by module. With none, ranks note which statements they reach."""

_reached = set()


class _Noting(ast.NodeTransformer):
    """A tracing function would miss the threads that autograd starts."""

    def __init__(self, module):
        self._module = module

    def visit(self, node):
        self.generic_visit(node)
        if not isinstance(node, ast.stmt):
            return node
        return [*ast.parse(f"_reach({f'{self._module}:{node.lineno}'!r})").body, node]


@functools.cache
def _compiled(module, source=None, noting=False):
    tree = ast.parse(source or original(module))
    return compile(_Noting(module).visit(tree) if noting else tree, f"<{module}>", "exec")


for _module in MODULES:  # Ranks are forked after this, and often.
    _compiled(_module, None, False)
    _compiled(_module, None, True)


@pytest.fixture(autouse=True)
def mutated(monkeypatch):
    order = Path(os.environ[ORDER])
    sources = json.loads(order.read_text())
    _reached.clear()
    for name in MODULES:
        module = types.ModuleType(f"tinyfsdp.{name}")
        module._reach = _reached.add
        monkeypatch.setitem(sys.modules, module.__name__, module)
        monkeypatch.setattr(tinyfsdp, name, module)
        exec(_compiled(name, sources.get(name), not sources), vars(module))
    monkeypatch.setattr(tinyfsdp, "ShardedModel", tinyfsdp.model.ShardedModel)
    yield
    if not sources:
        with order.with_name("reached").open("a") as file:
            file.write(" ".join(_reached) + "\n")
