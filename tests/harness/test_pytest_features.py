"""A test that takes `fsdp_world` behaves like any other pytest test."""

import re
import shlex
import subprocess

import pytest

from support import finish, run_pytest, start_pytest, write

TORCH = "--fsdp-impl=torch"

TESTS = """
import logging, os, sys, warnings
import pytest, torch
import torch.distributed as dist
from fsdp_conformance.harness import Capability, Level, Refused, clause, min_world_size, world_size

@pytest.mark.parametrize("make", [lambda: 1, lambda: 2], ids=["one", "two"])
def test_sum(fsdp_world, make):
    value = torch.tensor([make() * (fsdp_world.rank + 1.0)], device=fsdp_world.device)
    dist.all_reduce(value, group=fsdp_world.group)
    assert value.item() == make() * sum(range(fsdp_world.size + 1))
    assert len(set(fsdp_world.gather((os.getpid(), )))) == fsdp_world.size
    assert len(set(fsdp_world.gather(str(fsdp_world.device)))) == fsdp_world.size

def test_raises_and_warns(fsdp_world):
    with pytest.raises(ValueError), pytest.warns(UserWarning):
        warnings.warn("expected")
        raise ValueError

def test_does_not_raise(fsdp_world):
    with pytest.raises(ValueError):
        pass

def test_all_fail(fsdp_world):
    left = [1, 2]
    assert left == [1, 3]

def test_last_rank_fails(fsdp_world):
    print("out of", fsdp_world.rank)
    os.write(2, b"native error text")
    logging.getLogger("mine").warning("logged by %d", fsdp_world.rank)
    assert fsdp_world.rank != fsdp_world.size - 1

def test_warns_on_one_rank(fsdp_world):
    if fsdp_world.rank == 1:
        warnings.warn("mind this")

@pytest.mark.filterwarnings("error")
def test_warning_as_error(fsdp_world):
    warnings.warn("fatal here")

def test_freed_tensor_in_assertion(fsdp_world):
    freed = torch.ones(100000)
    freed.untyped_storage().resize_(0)
    assert freed is None

def test_skips(fsdp_world):
    pytest.skip("not today")

@pytest.mark.skipif(True, reason="by mark")
def test_skip_mark(fsdp_world):
    assert False

@pytest.mark.xfail(raises=KeyError)
def test_xfail_on_one_rank(fsdp_world):
    {0: 0}[fsdp_world.rank]

@pytest.mark.xfail(raises=KeyError)
def test_xfail_other_error(fsdp_world):
    raise ValueError

@pytest.mark.xfail(strict=True)
def test_xpass(fsdp_world):
    pass

@world_size(1)
def test_alone(fsdp_world):
    assert fsdp_world.size == 1

@min_world_size(3)
def test_three_or_more(fsdp_world):
    assert fsdp_world.size == 3

@pytest.fixture
def own(fsdp_world):
    return fsdp_world.rank * 10

def test_fixtures(own, tmp_path, monkeypatch, capsys, caplog, fsdp_world):
    logging.warning("heard")
    assert caplog.messages == ["heard"]
    assert own == fsdp_world.rank * 10
    assert len(set(fsdp_world.gather(tmp_path))) == 1
    assert list(tmp_path.iterdir()) == []
    monkeypatch.setenv("A", "b")
    print("x")
    assert capsys.readouterr().out == "x\\n"

def test_refused_fixture(fsdp_world, record_property):
    pass

def test_missing_fixture(fsdp_world, nonesuch):
    pass

def test_plain():
    assert not dist.is_initialized()

@clause("mine.core", Level.CORE)
def test_core_refused(fsdp_world):
    "It must work."
    raise Refused("not on Tuesdays")

@clause("mine.optional", Level.OPTIONAL, needs=[Capability.SUMMON])
def test_optional_refused(fsdp_world):
    "It must work."
    raise Refused("not on Tuesdays")
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("features")
    write(directory, test_mine=TESTS)
    return run_pytest(directory, TORCH, "--fsdp-device=sim", "--fsdp-world-size=2,3")


@pytest.mark.parametrize(
    ("case", "status", "message"),
    [
        ("test_sum[one-w2]", "passed", ""),
        ("test_sum[two-w3]", "passed", ""),
        ("test_raises_and_warns[w2]", "passed", ""),
        ("test_does_not_raise[w2]", "failed", "DID NOT RAISE"),
        ("test_all_fail[w3]", "failed", "ranks 0, 1, 2: AssertionError: assert [1, 2] == [1, 3]"),
        ("test_last_rank_fails[w3]", "failed", "rank 2: AssertionError: assert 2 != (3 - 1)"),
        ("test_warning_as_error[w2]", "failed", "fatal here"),
        ("test_freed_tensor_in_assertion[w2]", "failed", "<freed>"),
        ("test_skips[w2]", "skipped", "not today"),
        ("test_skip_mark[w2]", "skipped", "by mark"),
        ("test_xfail_on_one_rank[w2]", "known-deviation", "KeyError"),
        ("test_xfail_other_error[w2]", "failed", "ValueError"),
        ("test_xpass[w2]", "unexpected-pass", ""),
        ("test_alone[w1]", "passed", ""),
        ("test_three_or_more[w3]", "passed", ""),
        ("test_fixtures[w2]", "passed", ""),
        ("test_refused_fixture[w2]", "error", "the fixture 'record_property'"),
        ("test_missing_fixture[w2]", "error", "'nonesuch' was not found"),
        ("mine.core[w2]", "failed", "a core clause cannot be refused: not on Tuesdays"),
        ("mine.optional[w2]", "unsupported", "not on Tuesdays"),
    ],
)
def test_outcomes(run, case, status, message):
    assert run.statuses[case] == status, run.cases[case]
    assert message in run.cases[case]["message"]


def test_world_size_marks_limit_the_cases(run):
    assert {"test_alone[w2]", "test_three_or_more[w2]", "test_plain"}.isdisjoint(run.cases)


def test_identical_errors_are_folded(run):
    message = run.cases["test_all_fail[w3]"]["message"]
    assert message.count("Traceback") == 1
    assert "in test_all_fail" in message
    assert "_pytest" not in message


def test_output_and_warnings_name_their_rank(run):
    assert re.search(r"stdout rank 1.*\nout of 1", run.output)
    assert re.search(r"stderr rank 0.*\nnative error text", run.output)
    assert re.search(r"stderr rank 2.*\n.*WARNING mine: logged by 2", run.output)
    assert "[rank 1] UserWarning: mind this" in run.output


def test_the_report_has_its_fields(run):
    assert run.code == 1
    assert {"schema", "spec_version", "verdict", "implementation"} <= set(run.report)
    environment = run.report["environment"]
    assert (environment["device"], environment["backend"]) == ("sim", "simccl")
    case = run.cases["mine.core[w3]"]
    assert (case["clause"], case["world_size"]) == ("mine.core", 3)
    assert case["seconds"] > 0
    assert "verdict: not-conformant on sim" in run.output
    assert "refused: mine.core" in run.output


@pytest.mark.rare
def test_selection(tmp_path):
    write(tmp_path, test_mine=TESTS)
    options = (TORCH, "--fsdp-device=cpu")
    first = run_pytest(tmp_path, *options, "-x", "-k", "raise or all_fail")
    assert list(first.statuses.values()) == ["passed", "failed"]
    again = run_pytest(tmp_path, *options, "--lf")
    assert again.statuses == {"test_does_not_raise[w2]": "failed"}
    command = shlex.split(re.search(r"To run this case alone:\n(.*)", again.output)[1])
    assert run_pytest(tmp_path, *command[1:]).statuses == again.statuses


def test_a_run_in_which_no_case_ran_is_not_green(tmp_path):
    write(tmp_path, test_mine=TESTS)
    run = run_pytest(tmp_path, TORCH, "--fsdp-device=cpu", "-k", "test_skips or test_plain")
    assert run.code == pytest.ExitCode.NO_TESTS_COLLECTED
    assert "no case ran" in run.output


@pytest.mark.rare
def test_options_have_ini_keys(tmp_path):
    write(tmp_path, test_mine="def test_it(fsdp_world): assert fsdp_world.seed == 7")
    (tmp_path / "pytest.ini").write_text(
        "[pytest]\nfsdp_impl = torch\nfsdp_device = cpu\nfsdp_world_size = 1, 3\nfsdp_seed = 7\n"
    )
    assert run_pytest(tmp_path).statuses == {"test_it[w1]": "passed", "test_it[w3]": "passed"}


CLASSES = '''
import torch
from parameterized import parameterized
from fsdp_conformance.harness import TestCase

class TestMine(TestCase):
    world_size = 3

    def setUp(self):
        self.offset = self.rank

    @parameterized.expand([("a", 1), ("b", 2)])
    def test_expand(self, name, value):
        self.assertEqual(self.world.gather(self.offset + value), [value, value + 1, value + 2])

    def test_first_snapshot(self):
        self.assertExpectedInline(f"size\\n{self.world_size}\\n", """""")

    def test_second_snapshot(self):
        self.assertExpectedInline("same everywhere", """old""")

    def test_snapshot_differs_by_rank(self):
        self.assertExpectedInline(str(min(self.rank, 1)), """0""")

    def test_subtest(self):
        for number in (0, 1):
            with self.subTest(number=number):
                self.assertEqual(torch.tensor(number * self.rank), torch.tensor(0))
'''


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["0", "2"])
def test_classes_and_snapshots(tmp_path, workers):
    write(tmp_path, test_classes=CLASSES)
    options = (TORCH, "--fsdp-device=cpu", "-n", workers)
    accepting = run_pytest(tmp_path, *options, env={"EXPECTTEST_ACCEPT": "1"})
    expected = {
        "TestMine::test_expand_0_a[w3]": "passed",
        "TestMine::test_expand_1_b[w3]": "passed",
        "TestMine::test_first_snapshot[w3]": "passed",
        "TestMine::test_second_snapshot[w3]": "passed",
        "TestMine::test_snapshot_differs_by_rank[w3]": "failed",
        "TestMine::test_subtest[w3]": "failed",
    }
    assert accepting.statuses == expected, accepting.output
    assert "the ranks give different values" in accepting.output
    rewritten = CLASSES.replace('""""""', '"""\\\nsize\n3\n"""').replace("old", "same everywhere")
    assert (tmp_path / "test_classes.py").read_text() == rewritten
    assert run_pytest(tmp_path, *options[:2]).statuses == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "options", "status"),
    [
        ("breakpoint()", ["--fsdp-debug-rank=1"], "passed"),
        ("assert fsdp_world.rank == 0", ["--pdb"], "failed"),
    ],
)
def test_debugger_on_one_rank(tmp_path, line, options, status):
    source = f"""
    def test_it(fsdp_world):
        secret = 40 + fsdp_world.rank
        {line}
        fsdp_world.gather(secret)
    """
    write(tmp_path, test_mine=source)
    options = [TORCH, "--fsdp-device=cpu", "--fsdp-timeout=2", *options]
    process = start_pytest(tmp_path, *options, stdin=subprocess.PIPE)
    run = finish(process, tmp_path, typed="import time; time.sleep(3)\np secret\nc\n")
    assert "(Pdb rank 1) 41" in run.output
    assert run.statuses == {"test_it[w2]": status}
