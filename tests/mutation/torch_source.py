"""The functions of torch's two libraries: their statements, their mutants, and how to swap them."""

import ast
import builtins
import functools
import gc
import random
import types
from dataclasses import dataclass
from pathlib import Path

import torch.distributed.fsdp.sharded_grad_scaler
from mutants import changes, head, places

_FOLDER = Path(torch.distributed.fsdp.__file__).parent
FILES = {
    "fsdp1": sorted(_FOLDER.glob("*.py")),
    "fsdp2": sorted(_FOLDER.glob("_fully_shard/*.py")),
}
_PATHS = {path.name: path for paths in FILES.values() for path in paths}
_FUNCTIONS = [
    each
    for each in gc.get_objects()
    if type(each) is types.FunctionType
    and each.__code__.co_filename.startswith(str(_FOLDER))
    and "<" not in each.__code__.co_qualname
]

reached = set()
builtins._reach = reached.add


def _tree(name):
    return ast.parse(_PATHS[name].read_text())


def _functions(node):
    """The outermost ones."""
    for child in ast.iter_child_nodes(node):
        yield from [child] if isinstance(child, ast.FunctionDef) else _functions(child)


def _counts(node):
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    idle = ast.Raise | ast.Assert | ast.Pass | ast.Global | ast.Nonlocal
    return isinstance(node, ast.stmt) and not (is_text or isinstance(node, idle))


def statements(library):
    """The function of each statement, by its place. `raise` and `assert` do not count."""
    return {
        f"{path.name}:{node.lineno}": f"{path.name}: {function.name}"
        for path in FILES[library]
        for function in _functions(_tree(path.name))
        for node in ast.walk(function)
        if node is not function and _counts(node)
    }


class _Noting(ast.NodeTransformer):
    """A tracing function would miss the threads that autograd starts."""

    def __init__(self, name):
        self._name = name

    def visit(self, node):
        self.generic_visit(node)
        if not _counts(node):
            return node
        (note,) = ast.parse(f"_reach('{self._name}:{node.lineno}')").body
        return [ast.increment_lineno(note, node.lineno - 1), node]


def _swaps(name, tree):
    """Each live function of a file, with its code in `tree`."""
    found, waiting = {}, [compile(ast.fix_missing_locations(tree), str(_PATHS[name]), "exec")]
    while waiting:
        code = waiting.pop()
        found[code.co_filename, code.co_qualname, code.co_firstlineno] = code
        waiting += [each for each in code.co_consts if isinstance(each, types.CodeType)]
    return [(function, found[key]) for function, key in _KEYS.items() if key in found]


_KEYS = {
    f: (f.__code__.co_filename, f.__code__.co_qualname, f.__code__.co_firstlineno)
    for f in _FUNCTIONS
}


@functools.cache
def noting():
    """The swaps that make each statement add its place to `reached`."""
    swaps = []
    for name in _PATHS:
        tree = _tree(name)
        for function in _functions(tree):
            _Noting(name).generic_visit(function)
        swaps += _swaps(name, tree)
    return swaps


@dataclass(frozen=True)
class Mutant:
    name: str
    file: str
    line: int
    number: int
    """Among the changes that the file allows."""


def _changes(tree):
    for function in _functions(tree):
        for parent, field, node, scope, line in list(places(function, "", function.lineno)):
            for new in changes(field, node) if field != "decorator_list" else ():
                yield parent, field, node, new, scope, line


@functools.cache
def mutants(count, seed):
    """A sample of FSDP2's by name, no two in one statement."""
    counted = statements("fsdp2")
    every = [
        Mutant(f"{path.name}:{line} {scope[1:]}: {head(node)} -> {head(new)}", path.name, line, n)
        for path in FILES["fsdp2"]
        for n, (_, _, node, new, scope, line) in enumerate(_changes(_tree(path.name)))
        if f"{path.name}:{line}" in counted
    ]
    random.Random(seed).shuffle(every)
    distinct = {}
    for mutant in every:
        distinct.setdefault((mutant.file, mutant.line), mutant)
    return {each.name: each for each in list(distinct.values())[:count]}


@functools.cache
def mutating(file, numbers):
    """The swaps that make these changes to a file."""
    tree = _tree(file)
    chosen = [each for number, each in enumerate(_changes(tree)) if number in numbers]
    for parent, field, node, new, *_ in reversed(chosen):  # Inner statements come first.
        old = getattr(parent, field)
        changed = ast.copy_location(new, node)
        setattr(
            parent, field, changed if old is node else [changed if e is node else e for e in old]
        )
    return _swaps(file, tree)
