"""Keep what an earlier run wrote from being taken for this run's, without destroying it."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

import pytest

from fsdp_conformance.harness.report.text import printable

_KEY: pytest.StashKey[EarlierFiles] = pytest.StashKey()


class EarlierFiles:
    """They are renamed before anything can go wrong, since a killed run can do nothing."""

    def __init__(self) -> None:
        self._aside: dict[str, Path] = {}

    @classmethod
    def of(cls, config: pytest.Config) -> EarlierFiles:
        if _KEY not in config.stash:
            config.stash[_KEY] = files = cls()
            config.add_cleanup(files._tell)
        return config.stash[_KEY]

    def set_aside(self, paths: Iterable[Path], spared: Collection[Path]) -> None:
        """A path that cannot be written, or is among `spared`, is refused later."""
        for path in {*map(os.path.realpath, paths)} - {*map(os.path.realpath, spared)}:
            names = (f"{path}.old{number if number > 1 else ''}" for number in itertools.count(1))
            with contextlib.suppress(OSError):
                if os.path.isfile(path):
                    free = next(name for name in names if not os.path.lexists(name))
                    self._aside[path] = Path(path).rename(free)

    def find(self, path: Path) -> Path | None:
        return self._aside.get(os.path.realpath(path))

    def discard(self, path: Path) -> None:
        """This run has written a result of its own there."""
        if earlier := self._aside.pop(os.path.realpath(path), None):
            earlier.unlink(missing_ok=True)

    def put_back(self) -> None:
        """This run was about something else."""
        while self._aside:
            path, earlier = self._aside.popitem()
            if not os.path.lexists(path):
                earlier.rename(path)

    def _tell(self) -> None:
        for earlier in self._aside.values():
            print(printable(f"fsdp: an earlier run's file is now {earlier}"), file=sys.stderr)
