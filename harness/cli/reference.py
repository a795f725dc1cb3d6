"""The adapter's interface as a page of Markdown, written from its source."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import pairwise

from fsdp_conformance.harness.adapter import base, parallelism, recipe
from fsdp_conformance.harness.adapter.capabilities import Capability, Wording
from fsdp_conformance.harness.adapter.derived_grads import GradsFromStep
from fsdp_conformance.harness.adapter.loop import Loop
from fsdp_conformance.harness.adapter.module import ShardedModule
from fsdp_conformance.harness.adapter.settings import AdapterSettings
from fsdp_conformance.harness.signals import NotRun, Refused

CLASSES: tuple[type, ...] = (
    *(base.Adapter, base.LoopAdapter, AdapterSettings, Wording, Refused, NotRun),
    *(base.Sharded, ShardedModule, GradsFromStep),
    *(recipe.Recipe, recipe.Options, recipe.Strategy, recipe.Prefetch, recipe.Precision),
    *(recipe.SizePolicy, recipe.ClassPolicy, recipe.AlwaysPolicy, recipe.ParameterGroup),
    *(Loop, recipe.Wrapping, recipe.SummonRequest, recipe.Compile),
    *(parallelism.Axis, parallelism.TensorParallel, parallelism.Split),
    *(parallelism.Pipeline, parallelism.Schedule),
)
_INTRODUCTION = """\
# Reference for adapters

`fsdp-conformance reference` wrote this page from the source. Import every name from
`fsdp_conformance.harness`. [Writing an adapter](adapters.md) is the guide. The specification lists
the members of [`Capability`](specification.md#capabilities) and
[`Situation`](specification.md#situations) in lower case: `no_sync` is `Capability.NO_SYNC`.

*Only with* names the [capabilities](specification.md#capabilities) that a member belongs to. Unless
the adapter declares them, such a method is never called and such a field keeps its default.
*Collective* means that all ranks make the call together.
"""
_METHODS: Mapping[type, Mapping[Capability, tuple[str, ...]]] = {
    base.Adapter: base.ADAPTER_METHODS,
    base.Sharded: base.SHARDED_METHODS,
}
_FOR_THE_HARNESS = ("needs", "is_met_by", "matches", "capability", "__post_init__")


def render() -> str:
    index = ", ".join(f"[{each.__name__}](#{each.__name__.lower()})" for each in CLASSES)
    return "\n".join([_INTRODUCTION, f"{index}\n", *map(_section, CLASSES)])


def _section(cls: type) -> str:
    (tree,) = ast.parse(inspect.getsource(cls)).body
    assert isinstance(tree, ast.ClassDef)
    parents = [f"Derives from `{each.__name__}`." for each in cls.__bases__ if each in CLASSES]
    about = " ".join([*parents, _line(ast.get_docstring(tree)), *_only_with(_own(cls))])
    members = "".join(_members(cls, tree))
    return f"## {cls.__name__}\n\n{about}\n" + f"\n{members}" * bool(members)


def _own(cls: type) -> list[Capability]:
    return [vars(cls)["capability"]] if "capability" in vars(cls) else []


def _line(text: str | None) -> str:
    return " ".join((text or "").split())


def _only_with(capabilities: list[Capability]) -> list[str]:
    return [f"*Only with* {' or '.join(f'`{each}`' for each in capabilities)}."] * bool(
        capabilities
    )


def _members(cls: type, tree: ast.ClassDef) -> Iterator[str]:
    capabilities = _capabilities(cls, tree)
    for node, following in pairwise([*tree.body, None]):
        match node, following:
            case ast.FunctionDef(name=name) as function, _:
                text = ast.get_docstring(function)
                if not text and any(hasattr(parent, name) for parent in cls.__bases__):
                    continue  # It does what its parent says.
                shown, text = _signature(function), _required(function) + _line(text)
            case (
                ast.AnnAssign(target=ast.Name(id=name)) | ast.Assign(targets=[ast.Name(id=name)]),
                after,
            ):
                assert node
                shown = name if issubclass(cls, Enum) else ast.unparse(node)
                text = _line(_docstring(after))
            case _:
                continue
        if name not in _FOR_THE_HARNESS and (name == "__init__" or not name.startswith("_")):
            yield " ".join(filter(None, [f"- `{shown}`", text, *_only_with(capabilities[name])]))
            yield "\n"


def _docstring(node: ast.stmt | None) -> str:
    match node:
        case ast.Expr(value=ast.Constant(value=str(text))):
            return text
    return ""


def _decorators(function: ast.FunctionDef) -> list[str]:
    return [*map(ast.unparse, function.decorator_list)]


def _required(function: ast.FunctionDef) -> str:
    return "**Required.** " * ("abstractmethod" in _decorators(function))


def _signature(function: ast.FunctionDef) -> str:
    returns = ast.unparse(function.returns) if function.returns else "None"
    if "property" in _decorators(function):
        return f"{function.name}: {returns}"
    arguments = ast.unparse(function.args).removeprefix("self").removeprefix(", ")
    return f"{function.name}({arguments.replace('=', ' = ')}) -> {returns}"


def _capabilities(cls: type, tree: ast.ClassDef) -> Mapping[str, list[Capability]]:
    """By member: from the tables of methods, and from the table in the class's `needs`."""
    found = defaultdict(list)
    for capability, names in _METHODS.get(cls, {}).items():
        for name in names:
            found[name].append(capability)
    for table in (node for node in ast.walk(tree) if isinstance(node, ast.Dict)):
        for key, condition in zip(table.keys, table.values, strict=True):
            match key:
                case ast.Attribute(value=ast.Name(id="Capability"), attr=member):
                    if field := next(_fields_in(condition), None):
                        found[field].append(Capability[member])
    found.pop("group", None)  # Every recipe has one.
    return found


def _fields_in(condition: ast.expr) -> Iterator[str]:
    for node in ast.walk(condition):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name):
                yield name
