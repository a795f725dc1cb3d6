"""The command-line options and their ini keys."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from fsdp_conformance.harness.protocol.launch import Launch
from fsdp_conformance.harness.spec.clauses import Level
from fsdp_conformance.harness.spec.profiles import Profile
from fsdp_conformance.harness.spec.versions import LATEST, VERSIONS, has_profiles

T = TypeVar("T", int, float)
Name = TypeVar("Name", bound=str)

MOST_RANKS = 64

_ALLOCATORS = {"exact": False, "caching": True, "caching-if-sim": None}
_OPTIONS: dict[str, tuple[str | None, str]] = {
    "impl": ("NAME", "the library under test: a known name, module:Class or file.py:Class"),
    "device": ("TYPE", "auto (default), cuda, sim, cpu, or another accelerator type"),
    "backend": ("NAME", "the device's own by default; or such as gloo or cuda:nccl,cpu:gloo"),
    "share-devices": (None, "let ranks share a GPU, over NCCL, where there are too few"),
    "sim-allocator": ("KIND", "how sim counts bytes: exact (default), or caching, as CUDA does"),
    "world-size": ("N,...", "the number of ranks: 2 by default, or a list such as 1,2,3,4"),
    "clause": ("GLOB,...", "run only these clauses, such as 'summon.*', or these case ids"),
    "level": ("LEVEL,...", "run only the clauses of these levels: core, optional, recommended"),
    "profile": ("NAME,...", "run only the cases of these profiles, such as training,memory"),
    "spec": ("VERSION", f"run and judge by this specification (default {LATEST})"),
    "timeout": ("SECONDS", "the deadline of each case (default 120); an extended one gets five"),
    "node-timeout": ("SECONDS", "under torchrun, the silence that loses a node (default 30)"),
    "seed": ("N", "the base seed (default 0)"),
    "isolate": (None, "start fresh ranks for each case"),
    "full-product": (None, "run every combination of options, not only those of a default run"),
    "extended": (None, "also run the slow cases, and those that need other packages"),
    "require-conformant": (None, "exit 0 if the verdict is conformant, and non-zero if not"),
    "require-profile": ("NAME,...", "exit 0 if each of these profiles is met, and non-zero if not"),
    "baseline": ("REPORT", "tell inherited findings from new: a report, or a name such as torch"),
    "no-confirm": (None, "do not try a new failure again on fresh ranks"),
    "expect": ("FILE", "a TOML file of known deviations, besides the adapter's own"),
    "report": ("FILE", "write a JSON report"),
    "html": ("FILE", "write the report as one self-contained page"),
    "debug-rank": ("RANK", "the only rank that stops at breakpoint() and under --pdb"),
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("fsdp", "FSDP conformance")
    for name, (metavar, text) in _OPTIONS.items():
        if metavar:
            group.addoption(f"--fsdp-{name}", metavar=metavar, help=text)
            parser.addini(_key(name), text)
        else:
            group.addoption(f"--fsdp-{name}", action="store_true", default=None, help=text)
            parser.addini(_key(name), text, type="bool", default=False)
    text = "a setting of the adapter, such as fsdp_version=1; give it once for each"
    group.addoption("--fsdp-option", action="append", metavar="KEY=VALUE", help=text)
    parser.addini(_key("option"), text, type="linelist")


def _key(name: str) -> str:
    return f"fsdp_{name.replace('-', '_')}"


@dataclass(frozen=True)
class Settings:
    impl: str | None
    options: dict[str, str]
    """The adapter's."""
    demanded: bool
    """The command line names a library or asks for a result, so a run without cases is wrong."""
    device: str
    backend: str | None
    share_devices: bool
    caching_allocator: bool | None
    """None means only if the device is `sim`."""
    world_sizes: tuple[int, ...]
    clauses: tuple[str, ...]
    levels: tuple[Level, ...]
    profiles: tuple[Profile, ...]
    spec: str
    timeout: float
    seed: int
    isolate: bool
    full_product: bool
    extended: bool
    require_conformant: bool
    require_profiles: tuple[Profile, ...]
    baseline: tuple[Path, str] | None
    """As a path, and as it was given."""
    confirm: bool
    expect: Path | None
    report: Path | None
    html: Path | None
    debug_rank: int | None
    sim_devices: int | None
    launch: Launch | None
    """Set under torchrun."""
    node_timeout: float


class _Reader:
    """Takes each option from the command line, or else from the ini file."""

    def __init__(self, config: pytest.Config, parsed: argparse.Namespace) -> None:
        self._config = config
        self._parsed = parsed

    def given(self, name: str) -> bool:
        return getattr(self._parsed, _key(name), None) is not None

    def raw(self, name: str) -> Any:
        if self.given(name):
            return getattr(self._parsed, _key(name))
        try:
            return self._config.getini(_key(name))
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(f"{_key(name)}: {error}") from error

    def text(self, name: str) -> str | None:
        value = self.raw(name)
        text = ",".join(map(str, value)) if isinstance(value, list) else str(value).strip()
        if not text and self.given(name):
            raise pytest.UsageError(f"--fsdp-{name} is empty; expected {_OPTIONS[name][1]}")
        return text or None

    def items(self, name: str) -> list[str]:
        parts = (self.text(name) or "").replace("\n", ",").split(",")
        items = [part.strip() for part in parts if part.strip()]
        if not items and self.given(name):
            raise pytest.UsageError(f"--fsdp-{name} is empty; expected {_OPTIONS[name][1]}")
        return items

    def adapter_options(self) -> dict[str, str]:
        """The ini file's are for its own adapter. The command line's are added to them."""
        ini = self._config.getini
        stored = ini(_key("option")) if ini(_key("impl")) in ("", self.raw("impl")) else []
        return parse_adapter_options([*stored, *(self._parsed.fsdp_option or ())])

    def directory(self, name: str) -> Path:
        """What a relative path in this option is relative to."""
        ini = self._config.inipath
        return ini.parent if ini and not self.given(name) else self._config.invocation_params.dir

    def path(self, name: str) -> Path | None:
        text = self.text(name)
        return self.directory(name) / os.path.expanduser(text) if text else None


def _number(what: str, text: str, kind: Callable[[str], T], low: T, high: T, wanted: str) -> T:
    try:
        if low <= (value := kind(text)) <= high:
            return value
    except ValueError:
        pass
    raise pytest.UsageError(f"{what}: expected {wanted}, got {text!r}")


def choices(option: str, names: Iterable[str], known: Iterable[Name]) -> tuple[Name, ...]:
    """The members of `known` that are named, in any case and with `_` for `-`."""
    members = {str(each): each for each in known}
    try:
        return tuple(members[name.lower().replace("_", "-")] for name in names)
    except KeyError as error:
        problem = f"expected one of {', '.join(members)}, got {error.args[0]!r}"
        raise pytest.UsageError(f"{option}: {problem}") from None


def _count(what: str, text: str) -> int:
    return _number(what, text, int, 1, MOST_RANKS, f"a whole number from 1 to {MOST_RANKS}")


def read_settings(config: pytest.Config) -> Settings:
    read = _Reader(config, config.option)
    impl = read.text("impl")
    if impl and impl.rpartition(":")[0].endswith(".py") and not read.given("impl"):
        impl = str(read.path("impl"))
    launch = Launch.detect() if impl else None
    sizes = [
        _count("--fsdp-world-size", size)
        for item in read.items("world-size") or [str(max(2, launch.processes) if launch else 2)]
        for size in item.split()
    ]
    timeout, seed = read.text("timeout") or "120", read.text("seed") or "0"
    debug_rank, last = read.text("debug-rank"), max(sizes) - 1
    sim_devices = os.environ.get("FSDP_CONFORMANCE_SIM_DEVICES")
    allocator = (read.text("sim-allocator") or "exact").lower()
    if allocator not in _ALLOCATORS:
        raise pytest.UsageError(
            f"--fsdp-sim-allocator: expected exact or caching, got {allocator!r}"
        )
    (spec,) = choices("--fsdp-spec", [read.text("spec") or LATEST], VERSIONS)
    profiles = {
        name: choices(f"--fsdp-{name}", " ".join(read.items(name)).split(), Profile)
        for name in ("profile", "require-profile")
    }
    for name in profiles if not has_profiles(spec) else ():
        if profiles[name]:
            raise pytest.UsageError(f"--fsdp-{name}: specification {spec} has no profiles")
    baseline = read.path("baseline")
    results = ("impl", "report", "html", "require-conformant", "require-profile")
    return Settings(
        impl=impl,
        options=read.adapter_options() if impl else {},
        demanded=any(map(read.given, results)),
        device=(read.text("device") or "auto").lower(),
        backend=(read.text("backend") or "").lower() or None,
        share_devices=bool(read.raw("share-devices")),
        caching_allocator=_ALLOCATORS[allocator],
        world_sizes=tuple(dict.fromkeys(sizes)),
        clauses=tuple(read.items("clause")),
        levels=choices("--fsdp-level", " ".join(read.items("level")).split(), Level),
        profiles=profiles["profile"],
        spec=spec,
        timeout=_number("--fsdp-timeout", timeout, float, math.ulp(0), 1e6, "seconds, above 0"),
        seed=_number("--fsdp-seed", seed, int, 0, 2**62, "a whole number, 0 or more"),
        isolate=bool(read.raw("isolate")),
        full_product=bool(read.raw("full-product")),
        extended=bool(read.raw("extended")),
        require_conformant=bool(read.raw("require-conformant")),
        require_profiles=profiles["require-profile"],
        baseline=(baseline, str(read.text("baseline"))) if baseline else None,
        confirm=not read.raw("no-confirm"),
        expect=read.path("expect"),
        report=read.path("report"),
        html=read.path("html"),
        debug_rank=(
            _number("--fsdp-debug-rank", debug_rank, int, 0, last, f"a rank from 0 to {last}")
            if debug_rank
            else None
        ),
        sim_devices=_count("FSDP_CONFORMANCE_SIM_DEVICES", sim_devices) if sim_devices else None,
        launch=launch,
        node_timeout=_number(
            "--fsdp-node-timeout", read.text("node-timeout") or "30", float, 2, 1e6, "2 s or more"
        ),
    )


def read_paths(config: pytest.Config, parsed: argparse.Namespace, *names: str) -> list[Path]:
    """Those that can be read, even if other options cannot."""
    paths = []
    for name in names:
        with contextlib.suppress(pytest.UsageError):
            paths.append(_Reader(config, parsed).path(name))
    return [path for path in paths if path]


def junit_path(parsed: argparse.Namespace) -> Path | None:
    text = getattr(parsed, "xmlpath", None)
    return Path(os.path.expanduser(os.path.expandvars(text))) if text else None


def parse_adapter_options(items: Sequence[str]) -> dict[str, str]:
    """Of two with one key, the later wins."""
    options = {}
    for item in items:
        key, equals, value = map(str.strip, item.partition("="))
        if not (key and equals):
            raise pytest.UsageError(f"--fsdp-option: expected KEY=VALUE, got {item!r}")
        options[key.replace("-", "_")] = value
    return options


def require_writable(option: str, path: Path) -> None:
    """Refuse now a path that would lose the results at the end."""
    try:
        if path.is_dir():
            raise IsADirectoryError(0, "it is a directory")
        if path.exists() and not path.is_file():
            return  # A pipe or a device is written in place.
        path.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):
            path.stat()  # A link may lead in a circle.
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise pytest.UsageError(f"{option}: cannot write {path}: {error.strerror}") from error
