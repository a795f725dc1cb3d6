"""Run the environments of tox.ini that `check` leaves out and that need no GPU.

One that has passed on the same files is not run again, so a run that was cut off goes on where it
stopped. Logs and results are kept in reports/nightly/.
"""

import argparse
import hashlib
import json
import signal
import subprocess
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from filelock import FileLock, Timeout

FOLDER = Path("reports/nightly")
NOT_NIGHTLY = {"suite", "check", "gpu"}
TOX = (sys.executable, "-m", "tox")


@dataclass(frozen=True)
class Result:
    sources: str
    passed: bool
    seconds: int


def environments() -> list[str]:
    listed = subprocess.check_output([*TOX, "list", "--no-desc"], text=True).split()
    return [name for name in listed if name not in NOT_NIGHTLY]


def digest_of_sources() -> str:
    """Of the files as they are, committed or not. Only `check` reads the manual."""
    listing = ["git", "ls-files", "-z", "-co", "--exclude-standard", ":!docs", ":!*.md"]
    digest = hashlib.sha256()
    for name in sorted(subprocess.check_output(listing, text=True).split("\0")):
        if (path := Path(name)).is_file():
            digest.update(hashlib.sha256(name.encode() + b"\0" + path.read_bytes()).digest())
    return digest.hexdigest()


def stored(name: str, sources: str) -> Result | None:
    path = FOLDER / f"{name}.json"
    result = Result(**json.loads(path.read_text())) if path.exists() else None
    return result if result and result.sources == sources else None


def run(name: str) -> None:
    path, sources, start = FOLDER / f"{name}.json", digest_of_sources(), time.monotonic()
    path.unlink(missing_ok=True)
    with path.with_suffix(".log").open("w") as log:
        command = [*TOX, "run", "-e", name, "--skip-missing-interpreters=false"]
        tox = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            code = tox.wait()
        finally:  # On this signal tox ends its commands.
            tox.send_signal(signal.SIGINT)
            tox.wait()
    result = Result(sources, code == 0, round(time.monotonic() - start))
    path.with_suffix(".new").write_text(json.dumps(asdict(result)))
    path.with_suffix(".new").replace(path)


def show(name: str, result: Result | None) -> None:
    words = "not run on these files"
    if result:
        words = f"{'passed' if result.passed else 'FAILED'} in {result.seconds / 60:.1f} min"
        words += f"; see {FOLDER / name}.log" * (not result.passed)
    print(f"{name:<15}{words}", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(prog="./dev nightly", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these, in this order")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--again", action="store_true", help="run those that have passed, too")
    mode.add_argument("--status", action="store_true", help="run nothing, and show the results")
    mode.add_argument("--list", action="store_true", help="print the names as JSON")
    options, known = parser.parse_args(), environments()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"{unknown[0]!r} is none of {', '.join(known)}")
    names = options.names or known
    if options.list:
        print(json.dumps(names))
        return 0
    FOLDER.mkdir(parents=True, exist_ok=True)
    lock = FileLock(FOLDER / "lock", blocking=False)
    try:
        if not options.status:
            lock.acquire()
    except Timeout:
        parser.error("another nightly run is at work in this checkout")
    for name in names:
        earlier = stored(name, digest_of_sources())
        if not options.status and (options.again or not (earlier and earlier.passed)):
            run(name)
        show(name, stored(name, digest_of_sources()))
    sources = digest_of_sources()
    passed = sum(bool(result and result.passed) for result in (stored(n, sources) for n in names))
    print(f"nightly: {passed} of {len(names)} environments have passed on these files")
    return int(passed < len(names))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit("nightly: interrupted; the same command goes on from here")
