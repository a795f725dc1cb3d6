"""The written specification is the clauses' own text."""

import re
import subprocess
import sys
from dataclasses import fields
from itertools import combinations, product
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from fsdp_conformance.harness import Adapter, Options, Recipe, Sharded
from fsdp_conformance.harness.cli import reference
from fsdp_conformance.harness.spec.clauses import AREAS, catalogue
from fsdp_conformance.harness.spec.combinations import cover
from support import ROOT, run_pytest, write


def test_the_specification_is_not_stale():
    command = [Path(sys.executable).with_name("fsdp-conformance"), "spec"]
    generated = subprocess.run(command, capture_output=True, check=True).stdout
    written = (ROOT / "docs/specification.md").read_bytes()
    assert written == generated, "run: fsdp-conformance spec > docs/specification.md"


def test_the_reference_is_not_stale_and_describes_every_member():
    page = reference.render()
    assert (ROOT / "docs/reference.md").read_text() == page, "run: fsdp-conformance reference"
    assert re.findall(r"^- `[^`]*`(?: \*Only with\*.*)?$", page, re.MULTILINE) == []
    members = [each.name for kind in (Recipe, Options) for each in fields(kind)]
    members += [name for kind in (Adapter, Sharded) for name in vars(kind) if name[0] != "_"]
    assert [name for name in members if not re.search(rf"^- `{name}[:(]", page, re.MULTILINE)] == []
    assert re.search(r"^- `cpu_offload: .* \*Only with\* `cpu_offload`\.$", page, re.MULTILINE)


def test_clauses_are_distinct_and_normative():
    clauses = catalogue()
    assert len({clause.id for clause in clauses}) == len(clauses)
    assert {clause.id.partition(".")[0] for clause in clauses} == set(AREAS)
    for clause in clauses:
        advises = clause.level == "recommended" and "should" in clause.text
        assert advises or "must" in clause.text, clause.id


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=4))
def test_pairwise_covers_every_pair_and_each_value_alone(sizes):
    levels = [[f"{factor}.{value}" for value in range(size)] for factor, size in enumerate(sizes)]
    rows = cover(levels)
    covered = {pair for row in rows for pair in combinations(row, 2)}
    assert covered == {pair for row in product(*levels) for pair in combinations(row, 2)}
    for index, values in enumerate(levels):
        for value in values:
            assert tuple(value if i == index else each[0] for i, each in enumerate(levels)) in rows


def test_the_full_product_is_an_option(tmp_path):
    source = """
    from fsdp_conformance.harness import pairwise

    THREE = {"a": 0, "b": 1, "c": 2}

    @pairwise(x=THREE, y=THREE, z=THREE, w=THREE)
    def test(fsdp_world, x, y, z, w, request):
        assert request.node.name == "test[" + "-".join("abc"[n] for n in (x, y, z, w)) + "]"
    """
    write(tmp_path, test_options=source)
    options = ("--fsdp-impl=ddp", "--fsdp-device=cpu")
    pairs = run_pytest(tmp_path, *options)
    full = run_pytest(tmp_path, *options, "--fsdp-full-product")
    assert list(full.statuses.values()) == ["passed"] * 81
    assert pairs.statuses.items() < full.statuses.items()
    assert len(pairs.statuses) < 25
