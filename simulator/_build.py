"""Compiles the C++ part of the simulator, once for each build of torch."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from filelock import FileLock, Timeout

_SOURCES = Path(__file__).with_name("csrc")
_LIBRARY_NAME = "libfsdp_sim.so"
_SCRATCH_PREFIX = "scratch-"
_COMPILERS = ("c++", "g++", "clang++")
_FLAGS = ("-std=c++20", "-O1", "-DNDEBUG", "-fPIC", "-fvisibility=hidden", "-shared", "-s")
_SHOWN_OUTPUT = 4000  # characters; the first error is the one that matters


class BuildError(RuntimeError):
    """The simulator could not be compiled or cached."""


def build(progress: Callable[[str], None]) -> Path:
    """Return the compiled library, compiling it first unless the cache holds a sound copy.

    `progress` gets a message before compiling, and before waiting for another process to.
    """
    folder = _cache_root() / f"sim-{torch.__version__}-{_fingerprint()}"
    library = folder / _LIBRARY_NAME
    if _is_sound(library):
        return library
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            progress("waiting for another process to compile the simulated accelerator")
            lock.acquire()
        try:
            if not _is_sound(library):
                _compile(library, progress)
        finally:
            lock.release()
    except OSError as error:
        raise BuildError(
            f"cannot write to the cache at {folder}: {error}. "
            "Set FSDP_CONFORMANCE_CACHE to a writable folder."
        ) from error
    return library


def _cache_root() -> Path:
    if chosen := os.environ.get("FSDP_CONFORMANCE_CACHE"):
        return Path(chosen).absolute()
    caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(caches, "fsdp-conformance").absolute()


def _flags() -> list[str]:
    return [*_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"]


def _fingerprint() -> str:
    """Hash all that the library depends on, but for the compiler, which may be gone by now."""
    digest = hashlib.sha256()
    digest.update(repr((torch.version.git_version, platform.machine(), _flags())).encode())
    for source in sorted([*_SOURCES.glob("*.cpp"), *_SOURCES.glob("*.h")]):
        digest.update(source.name.encode() + b"\0" + source.read_bytes())
    return digest.hexdigest()[:16]


def _checksum(library: Path) -> bytes:
    return hashlib.sha256(library.read_bytes()).hexdigest().encode()


def _is_sound(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _checksum(library)
    except OSError:
        return False


def find_compiler() -> list[str]:
    """The command that `build` would compile with."""
    advice = "Install g++ 11 or newer (for example `apt install g++`), or set CXX to a compiler."
    try:
        chosen = shlex.split(os.environ.get("CXX", ""))
    except ValueError as error:
        raise BuildError(f"CXX is not a valid command: {error}") from error
    if chosen:
        if not shutil.which(chosen[0]):
            raise BuildError(f"CXX names {chosen[0]!r}, which was not found. {advice}")
        return chosen
    for name in _COMPILERS:
        if shutil.which(name):
            return [name]
    raise BuildError(f"the simulated accelerator needs a C++20 compiler; none was found. {advice}")


def _compile(library: Path, progress: Callable[[str], None]) -> None:
    compiler = find_compiler()
    progress(
        f"compiling the simulated accelerator for torch {torch.__version__}; "
        "this takes about half a minute, once"
    )
    for interrupted in library.parent.glob(f"{_SCRATCH_PREFIX}*"):
        shutil.rmtree(interrupted, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH_PREFIX, dir=library.parent) as scratch:
        # Parsing torch's headers is much of the work, so all sources form one translation unit.
        unit = Path(scratch, "all.cpp")
        names = sorted(source.name for source in _SOURCES.glob("*.cpp"))
        unit.write_text("".join(f'#include "{name}"\n' for name in names))
        output = Path(scratch, library.name)
        _run_compiler(compiler, unit, output)
        library.with_suffix(".sha256").write_bytes(_checksum(output))
        output.replace(library)


def _run_compiler(compiler: list[str], unit: Path, output: Path) -> None:
    torch_root = Path(torch.__file__).parent
    command = [
        *compiler,
        *_flags(),
        *("-iquote", str(_SOURCES), "-isystem", str(torch_root / "include")),
        *(str(unit), "-o", str(output)),
        *("-L", str(torch_root / "lib"), "-lc10", "-ltorch_cpu"),
    ]
    try:
        result = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"TMPDIR": str(unit.parent)},  # A killed compiler leaves its files.
        )
    except OSError as error:
        raise BuildError(f"cannot run the compiler {compiler[0]!r}: {error}") from error
    if result.returncode != 0 or not output.is_file():
        raise BuildError(
            f"the simulated accelerator did not compile (exit status {result.returncode}):\n"
            f"{shlex.join(command)}\n{result.stdout[:_SHOWN_OUTPUT]}"
        )
