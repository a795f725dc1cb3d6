"""Run the suite on the mutants of the example, and print the score.

Exits 1 if a mutant survives that survivors.toml does not list, or one that it lists is killed.
"""

import argparse
import random
import sys
import tomllib
from collections import Counter
from pathlib import Path

from hunt import hunt
from mutants import mutants


def survivors():
    """The kind of each listed survivor, by name."""
    listed = tomllib.loads(Path(__file__).with_name("survivors.toml").read_text())
    return {
        name: kind
        for kind, entries in listed.items()
        for entry in entries
        for name in entry["mutants"]
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", metavar="TEXT", default="", help="a part of the mutants' names")
    parser.add_argument("--sample", metavar="N", type=int, help="N of those that must be killed")
    parser.add_argument("--seed", type=int, default=0, help="for the sample")
    options, arguments = parser.parse_known_args()
    listed = survivors()
    chosen = [mutant for name, mutant in mutants().items() if options.only in name]
    if options.sample is not None:
        chosen = [mutant for mutant in chosen if mutant.name not in listed]
        random.Random(options.seed).shuffle(chosen)
        del chosen[options.sample :]
    if not chosen:
        parser.error("no mutant is chosen")
    counts, surprises = Counter(), []

    def tell(mutant, killer):
        counts["killed" if killer else listed.get(mutant.name, "not listed")] += 1
        line = f"{killer['id'] if killer else 'SURVIVED':56} {mutant.name}"
        print(line, flush=True)
        if bool(killer) == (mutant.name in listed):
            surprises.append(line)

    if code := hunt(chosen, tell, arguments):
        return code
    killed = counts.pop("killed", 0)
    print(f"\nkilled {killed} of {len(chosen)} mutants ({killed / len(chosen):.0%})")
    for kind, count in counts.items():
        print(f"survived, {kind}: {count}")
    for line in surprises:
        print(f"survivors.toml disagrees: {line}")
    return 1 if surprises else 0


if __name__ == "__main__":
    sys.exit(main())
