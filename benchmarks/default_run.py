"""Time today's default runs on `sim` beside the first release's on `torch`.

The runs take turns, and each ratio is the median over the rounds. Run it on an idle machine, in a
clone with its history. It exits 1 if a target is missed.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import first_release

PYTEST = ("-m", "pytest", "--pyargs", "fsdp_conformance.suites", "--fsdp-device=sim")
TORCH = "--fsdp-impl=torch"
TARGETS = {(TORCH,): 1.5, ("--fsdp-impl=torch-fsdp2",): 2.0, (TORCH, "--fsdp-level=core"): 0.2}


def seconds(folder: Path, arguments: tuple[str, ...], variables: dict[str, str]) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *PYTEST, *arguments],
        cwd=folder,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    times: dict[tuple[str, ...], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        first = first_release.install(first_release.unpack(folder), folder / "installed")
        for variables in (first, {}):  # Each builds its simulator, and caches its bytecode.
            seconds(folder, (TORCH, "-k", "train"), variables)
        for _ in range(rounds):
            times[()].append(seconds(folder, (TORCH,), first))
            for arguments in TARGETS:
                times[arguments].append(seconds(folder, arguments, {}))
    print(f"{'commit ' + first_release.COMMIT:<40}{statistics.median(times[()]):6.1f} s")
    missed = False
    for arguments, target in TARGETS.items():
        ratios = [ours / theirs for ours, theirs in zip(times[arguments], times[()], strict=True)]
        ratio = statistics.median(ratios)
        missed |= ratio > target
        print(
            f"{' '.join(arguments):<40}{statistics.median(times[arguments]):6.1f} s  {ratio:.3f}"
            f" ({min(ratios):.3f} to {max(ratios):.3f}), at most {target}"
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
