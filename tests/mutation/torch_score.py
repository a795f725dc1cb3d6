"""Measure the suite on torch's own FSDP: the statements that it runs, and what it catches.

Faults are planted together, and are tried apart only on a case that then goes wrong. So a sample
costs about one run. One fault may hide another, which can only lower the score.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parent.parent / "faults"))

import pytest
import torch_source
from _pytest.runner import runtestprotocol
from planting import Patcher
from torch_plugin import ORDER, fault_in

from fsdp_conformance.harness.search.engine import PLAN, Plan
from fsdp_conformance.harness.spec.status import FAULTS, RED, Status

_ARGUMENTS = (
    *("--pyargs", "fsdp_conformance.suites", "-c", os.devnull, "--noconftest", "-qq"),
    *("-p", "torch_plugin", "-p", "no:cacheprovider", "--disable-warnings"),
    *("--fsdp-device=sim", "--fsdp-timeout=40", "--fsdp-no-confirm"),
)
ADAPTERS = {"fsdp1": ("torch", "torch-orig-params"), "fsdp2": ("torch-fsdp2",)}


class _Loop:
    """A plugin that hands each case to `visit`, with a function that runs it under an order.

    It prints the names that `visit` yields."""

    def __init__(self, visit, order):
        self._visit, self._order = visit, order

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        session.config.pluginmanager.unregister(name="fsdp-recorder")  # No verdict is wanted.
        session.config.stash[PLAN] = Plan(shrink_seconds=0)
        capture = session.config.pluginmanager.get_plugin("capturemanager")
        for case in session.items:
            for name in self._visit(case.case_id, lambda case=case, **o: self._run(case, o)):
                with capture.global_and_fixture_disabled():
                    print(f"{case.case_id:56} {name}", flush=True)
        return True

    def _run(self, case, order):
        """The case's status, and the statements that it ran if they were noted."""
        self._order.write_text(json.dumps(order))
        (notes := self._order.with_name("reached")).write_text("")
        reports = runtestprotocol(case, log=False)
        case._report_sections.clear()
        record = next(each.fsdp_case for each in reports if hasattr(each, "fsdp_case"))
        return record["status"], set(notes.read_text().split())


def each_case(impl, visit, arguments):
    with tempfile.TemporaryDirectory() as folder:
        order = Path(folder, "order")
        with mock.patch.dict(os.environ, {ORDER: str(order), "PYTEST_ADDOPTS": ""}):
            given = [*_ARGUMENTS, f"--rootdir={folder}", f"--fsdp-impl={impl}", *arguments]
            if code := pytest.main(given, plugins=[_Loop(visit, order)]):
                sys.exit(code)


def culprits(suspects, is_red):
    """Those that make a case go wrong by themselves."""
    if not (suspects and is_red(suspects)):
        return []
    if len(suspects) == 1:
        return suspects * is_red(suspects)  # Once more, so that no accident counts.
    middle = len(suspects) // 2
    return culprits(suspects[:middle], is_red) + culprits(suspects[middle:], is_red)


def print_coverage(library, reached):
    counted = torch_source.statements(library)
    missed = Counter(function for place, function in counted.items() if place not in reached)
    for function, count in missed.most_common():
        print(f"{count:5} not run in {function}")
    run = len(counted) - missed.total()
    print(f"passing cases run {run} of {len(counted)} statements ({run / len(counted):.1%})")


def survey(impl, alive, arguments):
    """By passing case, the statements that it runs; and the cases that kill some of `alive`.

    The killed mutants are taken out of `alive`."""
    statements, killers = {}, set()

    def visit(case, run):
        status, places = run(noting=True)
        if status != Status.PASSED:
            return
        statements[case] = places

        def is_red(names):
            return run(mutants=[(alive[n].file, alive[n].number) for n in names])[0] in FAULTS

        near = [name for name, each in alive.items() if f"{each.file}:{each.line}" in places]
        for name in culprits(near, is_red):
            killers.add(case)
            yield alive.pop(name).name

    each_case(impl, visit, arguments)
    return statements, killers


def measure(options, arguments):
    alive = dict(torch_source.mutants(options.mutants, options.seed))
    count, reached = len(alive), set()
    for impl in ADAPTERS[options.library]:
        reached.update(*survey(impl, alive, arguments)[0].values())
    print_coverage(options.library, reached)
    for name, each in alive.items():
        print(f"{'SURVIVED' if f'{each.file}:{each.line}' in reached else 'NOT RUN':56} {name}")
    if count:
        print(f"killed {count - len(alive)} of {count} mutants")


def compatible(files):
    """The files in groups whose faults can be planted together."""
    groups = []
    for file in files:
        for group in [*groups, fresh := []]:
            with pytest.MonkeyPatch.context() as monkeypatch:
                patcher = Patcher(monkeypatch)
                try:
                    for each in [*group, file]:
                        fault_in(each)["plant"](patcher)
                except Exception:
                    if group:
                        continue
                    raise
            groups += [fresh] * (not group)
            group.append(file)
            break
    return groups


def sample(options, arguments):
    """Each file has a fault: its `plant`, and the name of its adapter as `IMPL`."""
    files, caught = [str(each.resolve()) for each in options.files], {}
    for impl in sorted({fault_in(each)["IMPL"] for each in files}):
        groups = compatible([each for each in files if fault_in(each)["IMPL"] == impl])

        def visit(case, run, groups=groups):
            for group in groups:
                alive = [each for each in group if each not in caught]
                if alive and run(faults=alive)[0] in FAULTS and run()[0] not in RED:
                    for file in culprits(alive, lambda some: run(faults=some)[0] in FAULTS):
                        caught[file] = case
                        yield Path(file).stem

        each_case(impl, visit, arguments)
    for file in (each for each in files if each not in caught):
        print(f"{'NOT CAUGHT':56} {Path(file).stem}")
    print(f"caught {len(caught)} of {len(files)} faults")


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to pytest.")
    commands = parser.add_subparsers(required=True)
    for library in ADAPTERS:
        command = commands.add_parser(library, help="the statements that passing cases run")
        command.set_defaults(run=measure, library=library, mutants=0, seed=0)
    command.add_argument("--mutants", type=int, metavar="N", help="also try so many mutants")
    command.add_argument("--seed", type=int, help="for the choice of mutants")
    command = commands.add_parser("sample", help="the faults in these files that are caught")
    command.add_argument("files", nargs="+", type=Path)
    command.set_defaults(run=sample)
    options, arguments = parser.parse_known_args()
    options.run(options, arguments)


if __name__ == "__main__":
    main()
