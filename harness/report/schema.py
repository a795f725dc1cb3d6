"""The report's JSON Schema, generated from its dataclasses so that the two cannot drift."""

from __future__ import annotations

import ast
import inspect
import json
from dataclasses import MISSING, fields, is_dataclass
from itertools import pairwise
from typing import Any, get_args, get_origin, get_type_hints

from fsdp_conformance.harness.report.model import SCHEMA, Report

_PLAIN = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def render() -> str:
    head = {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"fsdp-conformance report, schema {SCHEMA}",
        "description": "Later releases may add fields, so unknown ones are allowed.",
    }
    return json.dumps(head | _schema(Report), indent=1, ensure_ascii=False) + "\n"


def _schema(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is list:
        return {"type": "array", "items": _schema(get_args(kind)[0])}
    if options := get_args(kind):
        return {"type": [_PLAIN[each] for each in options]}
    if not (is_dataclass(kind) and isinstance(kind, type)):
        return {"type": _PLAIN[kind]}
    hints, notes = get_type_hints(kind), _notes(kind)
    properties = {
        each.name: _schema(hints[each.name]) | dict(each.metadata) | notes.get(each.name, {})
        for each in fields(kind)
    }
    required = [
        each.name for each in fields(kind) if each.default is each.default_factory is MISSING
    ]
    return {"type": "object", "required": required, "properties": properties}


def _notes(kind: type) -> dict[str, dict[str, str]]:
    """The docstring under each field."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): {"description": " ".join(ast.literal_eval(note.value).split())}
        for field, note in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(note, ast.Expr)
    }
