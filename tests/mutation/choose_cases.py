"""Find the cases that add nothing to a default run, and list them for this release.

Only a clause that multiplies parameters can lose cases. docs/power.md has the rules.
"""

import argparse
import json
import sys
import tomllib
from collections import defaultdict
from importlib.metadata import version
from itertools import combinations
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).resolve().parent.parent))

import torch_score
import torch_source
from hunt import hunt
from mutants import mutants
from planting import aims
from score import survivors

from fsdp_conformance.harness.report import baselines
from fsdp_conformance.harness.spec import default_run
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.status import FAULTY, Status
from renew_baselines import NAMES
from support import ROOT, collected_cases

MEASURED = ("torch", "torch-orig-params", "torch-fsdp2", "tinyfsdp")
HEADING = """\
# The cases that only --fsdp-full-product runs, by release. tests/mutation/choose_cases.py writes
# this file. The lists of earlier releases stay, since their reports are verified by them.
"""


def values_of(case):
    parameters = case.test.callspec.params if hasattr(case.test, "callspec") else {}
    return [f"{name}={value!r}" for name, value in sorted(parameters.items())]


def measure(impl, clauses):
    """The statements of the library that each case runs, and the cases that kill its mutants."""
    arguments = [f"--fsdp-clause={','.join(clauses)}"]
    if impl != "tinyfsdp":
        alive = dict(torch_source.mutants(100 * (impl == "torch-fsdp2"), 0))
        return torch_score.survey(impl, alive, arguments)
    statements, killers, listed = {}, set(), survivors()
    mortal = [mutant for name, mutant in mutants().items() if name not in listed]

    def tell(mutant, killer):
        print(f"{killer['id'] if killer else 'SURVIVED':56} {mutant.name}", flush=True)
        killers.update([killer["id"]] if killer else [])

    if code := hunt(mortal, tell, statements=statements):
        sys.exit(code)
    return statements, killers


def evidence(folder, impl, clauses):
    path = folder / f"{impl}.json"
    if not path.exists():
        path.write_text(json.dumps(measure(impl, clauses), default=sorted))
    return json.loads(path.read_text())


def choose(cases, statements, killers, reports):
    """The ids of those that stay."""
    kept = {*killers, *(next(filter(aim.fits, cases)) for aim in aims())}
    shows = defaultdict(set)
    """By case, what some case that stays must show too."""
    by_value = defaultdict(list)
    for name, case in cases.items():
        clause, values = case.clause.id, values_of(case)
        area = clause.partition(".")[0]
        if len(values) < 2 or case.clause.level == Level.CORE:
            kept.add(name)
        if case.size <= 2:
            shows[name] |= {(area, case.size, *pair) for pair in combinations(values, 2)}
        shows[name] |= {(clause, case.size, case.profile)}
        for impl, by_case in statements.items():
            shows[name] |= {(clause, impl, place) for place in by_case.get(name, ())}
        for value in values:
            by_value[clause, value].append(case)
    # A library that lacks one option must still meet each value that it could have met.
    for key, having in by_value.items():
        for case in having:
            if not any(other.needs < case.needs for other in having):
                shows[case.case_id].add((*key, case.needs))
    for library, report in reports.items():
        for record in (each for each in report.cases if each.id in cases):
            if record.status in FAULTY:
                finding = (record.deviation, record.effect, record.profile)
                shows[record.id].add((record.clause, library, *finding))
            elif record.status == Status.PASSED or record.refused:
                for value in values_of(cases[record.id]):
                    shows[record.id].add((record.clause, library, record.status, value))
                shows[record.id].add((record.clause, library, record.status, record.profile))
    return kept | cover(shows, kept)


def cover(shows, kept):
    """Few cases that show all that `kept` do not: each time, the first that adds most."""
    shown = set().union(*(shows[name] for name in kept))
    new = {name: each - shown for name, each in shows.items()}
    added = set()
    while new := {name: each for name, each in new.items() if each}:
        added.add(best := max(new, key=lambda name: len(new[name])))
        shown = new.pop(best)
        for each in new.values():
            each.difference_update(each & shown)
    return added


def write(left_out):
    path = ROOT / "suites" / default_run.LISTS
    lists = tomllib.loads(path.read_text()) | {version("fsdp-conformance"): sorted(left_out)}
    tables = (f'"{release}" = {json.dumps(ids, indent=4)}\n' for release, ids in lists.items())
    path.write_text(HEADING + "".join(tables))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where measurements are kept, and found again")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with mock.patch.object(default_run, "full_product_only", return_value=frozenset()):
        cases = collected_cases()
        clauses = sorted({case.clause.id for case in cases.values() if len(values_of(case)) > 1})
        found = {impl: evidence(folder, impl, clauses) for impl in MEASURED}
    statements = {impl: each[0] for impl, each in found.items()}
    killers = {name for each in found.values() for name in each[1]}
    reports = {name: baselines.read_shipped(name) for name in NAMES}
    left_out = cases.keys() - choose(cases, statements, killers, reports)
    write(left_out)
    print(f"a default run leaves out {len(left_out)} of {len(cases)} cases")


if __name__ == "__main__":
    main()
