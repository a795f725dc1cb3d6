"""Every small mechanical change to the example library.

mutmut and Cosmic Ray start a test run for each mutant, and neither deletes statements, which is
how a missing wait or free is made.
"""

import ast
import copy
import functools
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

MODULES = ("layout", "streams", "trees", "unit", "calls", "model")
"""The library without its adapter. Each imports only those before it."""

_OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.Div: [ast.Mult],
    ast.Mod: [ast.FloorDiv],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq, ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.LtE],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
    ast.And: [ast.Or],
    ast.Or: [ast.And],
}
_NAMES = {
    "all": "any",
    "MAX": "SUM",
    "SUM": "MAX",
    "new_zeros": "new_ones",
    "zeros_like": "ones_like",
    "add_": "copy_",
    "size": "rank",
    "rank": "size",
    "param_dtype": "reduce_dtype",
    "reduce_dtype": "param_dtype",
}
_WRAPPERS = {"to", "detach", "flatten", "view", "view_as", "div_", "pow_", "requires_grad_"}
"""Methods that give a tensor for a tensor, so that a call can be left out."""


@dataclass(frozen=True)
class Mutant:
    name: str
    """It has no line number, so it outlives edits elsewhere."""
    module: str
    line: int
    """Where the statement that it changes starts."""
    source: str
    """The whole changed module."""


@functools.cache
def original(module):
    return Path(find_spec("tinyfsdp").origin).with_name(f"{module}.py").read_text()


def _with(node, **fields):
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _statements(node):
    """What a statement can be replaced with."""
    match node:
        case ast.Expr(ast.Call()) | ast.Delete() | ast.Raise():
            yield ast.Pass()
        case ast.Assign(targets, value):
            # Without a name's first assignment, all that follows is a NameError.
            read = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
            names = getattr(targets[0], "elts", targets)
            if all(not isinstance(each, ast.Name) or each.id in read for each in names):
                yield ast.Pass()
        case ast.AugAssign(op=op):
            yield ast.Pass()
            yield from (_with(node, op=other()) for other in _OPERATORS.get(type(op), []))
        case ast.With(body=body):
            yield ast.If(ast.Constant(True), body, [])
        case ast.Try(body=body, finalbody=last):
            yield ast.If(ast.Constant(True), body + last, [])
        case ast.For(iter=items):
            first = ast.parse(f"list({ast.unparse(items)})[:-1]", mode="eval").body
            yield _with(node, iter=first)


def _expressions(node):
    """What an expression can be replaced with."""
    match node:
        case ast.BinOp(op=op):
            yield from (_with(node, op=other()) for other in _OPERATORS.get(type(op), []))
        case ast.BoolOp(op, values):
            yield from (_with(node, op=other()) for other in _OPERATORS[type(op)])
            yield from values
        case ast.Compare(ops=[op]):
            yield from (_with(node, ops=[other()]) for other in _OPERATORS.get(type(op), []))
        case ast.UnaryOp(operand=operand):
            yield operand
        case ast.Constant(bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(int(value)):
            yield ast.Constant(value + 1)
        case ast.JoinedStr(values):
            yield ast.JoinedStr([each for each in values if not isinstance(each, ast.Constant)])
        case ast.Name(name) if name in _NAMES and isinstance(node.ctx, ast.Load):
            yield _with(node, id=_NAMES[name])
        case ast.Attribute(attr=name) if name in _NAMES:
            yield _with(node, attr=_NAMES[name])
        case ast.Attribute(value, "data"):
            yield value
        case ast.Call(function, arguments, keywords):
            for dropped in keywords:
                if dropped.arg != "strict":
                    yield _with(node, keywords=[each for each in keywords if each is not dropped])
            if getattr(function, "attr", None) in _WRAPPERS:
                yield function.value
            if ast.unparse(function) in ("copy.copy", "weakref.proxy", "dict"):
                yield from arguments


def changes(field, node):
    """What a node in this field of its parent can be replaced with."""
    constants = [ast.Constant(True), ast.Constant(False)] if field in ("test", "ifs") else []
    return [*_statements(node), *_expressions(node), *constants]


def places(parent, scope, line):
    """Each node that runs, with its parent, its field, its scope and its statement's line."""
    if isinstance(parent, ast.ClassDef | ast.FunctionDef):
        scope = f"{scope}.{parent.name}"
    # The wording of an error and zip's own check change nothing that a library must do.
    if isinstance(parent, ast.Raise) or getattr(parent, "arg", None) == "strict":
        return
    for field, value in ast.iter_fields(parent):
        for node in value if isinstance(value, list) else [value]:
            if isinstance(node, ast.AST) and field not in ("annotation", "returns"):
                here = node.lineno if isinstance(node, ast.stmt) else line
                yield parent, field, node, scope, here
                yield from places(node, scope, here)


def head(node):
    return ast.unparse(node).partition("\n")[0].removesuffix(":")


def _source_with(tree, parent, field, node, new):
    old = getattr(parent, field)
    setattr(parent, field, new if old is node else [new if each is node else each for each in old])
    source = ast.unparse(tree)
    setattr(parent, field, old)
    return source


@functools.cache
def mutants():
    """All of them by name, without those that come out as the same source."""
    found, sources, counts = {}, set(), Counter()
    for module in MODULES:
        tree = ast.parse(original(module))
        for parent, field, node, scope, line in list(places(tree, module, 0)):
            for new in changes(field, node):
                source = _source_with(tree, parent, field, node, new)
                if source not in sources:
                    sources.add(source)
                    context = f" in {head(parent)}" if isinstance(node, ast.Constant) else ""
                    name = f"{scope}: {head(node)} -> {head(new)}{context}"
                    counts[name] += 1
                    name += f" ({counts[name]})" * (counts[name] > 1)
                    found[name] = Mutant(name, module, line, source)
    return found
