"""Print which clauses catch which planted fault. Exits 1 if a fault is not caught."""

import argparse
import fnmatch
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from planting import aims, faults, link_of
from sessions import CLASSES, aimed_case, run_aimed, run_with

from fsdp_conformance.harness.spec.status import FAULTS


def aimed(directory, impl):
    """Each fault, with the cases that it aims at."""
    if chosen := faults(impl):
        run = run_aimed(directory, impl)
        for name in chosen:
            mine = [aim for aim in aims() if (aim.fault, aim.impl) == (name, impl)]
            yield name, [aimed_case(run, aim) for aim in mine]


def everywhere(directory, impl, pattern, arguments):
    """Each matching fault, with all cases."""
    for name in fnmatch.filter(faults(impl), pattern):
        yield name, run_with(directory, impl, name, *arguments).cases.values()


def print_totals(catchers):
    print(f"\n{'':20}{'faults':>8}{'caught':>8}{'linked':>8}{'clauses':>9}")
    for title in (*CLASSES, "all"):
        rows = {key: found for key, found in catchers.items() if title in ("all", key[0])}
        names = {name for _, name in rows}
        missed = {name for (_, name), found in rows.items() if not found}
        linked = sum(bool(link_of(faults()[name])) for name in names)
        clauses = set().union(*rows.values())
        print(f"{title:20}{len(names):8}{len(names - missed):8}{linked:8}{len(clauses):9}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--all-clauses",
        metavar="GLOB",
        help="run the whole suite once for each fault with such a name; "
        "further options, such as --fsdp-clause, go to pytest",
    )
    options, arguments = parser.parse_known_args()
    pattern = options.all_clauses
    if arguments and pattern is None:
        parser.error(f"{arguments[0]} needs --all-clauses")
    if not fnmatch.filter(faults(), "*" if pattern is None else pattern):
        parser.error("no fault matches")
    catchers = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for impl in CLASSES:
            met = everywhere(folder, impl, pattern, arguments) if pattern else aimed(folder, impl)
            for fault, cases in met:
                found = {case["clause"] for case in cases if case["status"] in FAULTS}
                catchers[impl, fault] = found
                print(f"{impl}: {fault} {link_of(faults()[fault]) or ''}".rstrip())
                print(f"    {' '.join(sorted(found)) or 'NOT CAUGHT'}", flush=True)
    print_totals(catchers)
    return 0 if all(catchers.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
