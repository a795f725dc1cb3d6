"""What keeps the source easy to find one's way in. import-linter checks the layers."""

import ast
import re
from collections import Counter

from fsdp_conformance import harness
from support import ROOT

FIRST_RELEASE = """
Adapter AlwaysPolicy Capability ClassPolicy Collective Conditions ForwardProbe GradsFromStep Level
Meter ModelProbe NotRun OptimizerFactory Options ParameterGroup Pass Policy Precision Prefetch
RaceCheck Recipe ReductionHook Refused Seen Sharded ShardedModule Situation SizePolicy Space
StateKind Strategy Summon TestCase Trial Wording World Wrapping adam adamw assert_close
assert_same_tensors clause default_loss expose_races has_storage min_world_size momentum pairwise
precondition record_collectives searching sgd world_size
"""


def test_every_name_of_the_first_release_is_still_exported():
    assert set(FIRST_RELEASE.split()) <= set(harness.__all__)
    assert all(hasattr(harness, name) for name in harness.__all__)
    assert harness.Summon is harness.SummonRequest
    assert isinstance(harness.Trial.twin, property)


def test_the_harness_has_three_loose_modules():
    assert len(list((ROOT / "harness").glob("*.py"))) <= 3


def test_no_name_stands_for_two_classes():
    files = [*(ROOT / "harness").rglob("*.py"), *(ROOT / "suites/scenarios").glob("*.py")]
    names = Counter(
        node.name
        for path in (*files, ROOT / "models/trees.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_no_clause_compares_the_name_of_a_device():
    compares = re.compile(r"""\.type (==|!=|in|not in) [("']|\.is_cuda\b""")
    assert [p.name for p in (ROOT / "suites").rglob("*.py") if compares.search(p.read_text())] == []
