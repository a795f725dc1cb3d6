"""The build cache, with a shell script in place of the compiler."""

import multiprocessing
import os
import shutil
import signal
import threading

import pytest
import torch

from fsdp_conformance.simulator import BuildError, _build, build

FORK = multiprocessing.get_context("fork")


class Compiler:
    def __init__(self, folder):
        self.path = folder / "fake compiler"
        self.log = folder / "runs"
        self.log.touch()
        self.does('echo library > "$output"')

    def does(self, action):
        self.path.write_text(
            "#!/bin/sh\n"
            'while [ "$1" != -o ]; do shift; done\n'
            f'output="$2"\necho run >> "{self.log}"\n{action}\n'
        )
        self.path.chmod(0o755)

    @property
    def runs(self):
        return len(self.log.read_text().splitlines())


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    compiler = Compiler(tmp_path)
    monkeypatch.setenv("CXX", f"'{compiler.path}' --some-flag")
    monkeypatch.setenv("FSDP_CONFORMANCE_CACHE", str(tmp_path / "cache"))
    return compiler


def test_a_cached_library_needs_no_compiler_and_says_nothing(compiler):
    messages, threads = [], threading.active_count()
    library = build(messages.append)
    compiler.path.unlink()
    assert build(messages.append) == library
    assert library.read_text() == "library\n"
    assert [message.split()[0] for message in messages] == ["compiling"]
    assert threading.active_count() == threads


def test_cache_location(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert build(print).is_relative_to(tmp_path / "cache")
    monkeypatch.delenv("FSDP_CONFORMANCE_CACHE")
    assert build(print).is_relative_to(tmp_path / "xdg/fsdp-conformance")
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert build(print).is_relative_to(tmp_path / "home/.cache/fsdp-conformance")


def test_other_sources_or_another_torch_build_anew(tmp_path, monkeypatch):
    sources = shutil.copytree(_build._SOURCES, tmp_path / "csrc")
    libraries = {build(print)}
    (sources / "device.h").write_text("// edited")
    monkeypatch.setattr(_build, "_SOURCES", sources)
    libraries.add(build(print))
    monkeypatch.setattr(torch.version, "git_version", "another")
    libraries.add(build(print))
    assert len(libraries) == 3


def test_simultaneous_builds_compile_once(compiler):
    compiler.does('printf lib > "$output"; sleep 0.5; echo rary >> "$output"')
    results = FORK.SimpleQueue()
    builders = [
        FORK.Process(target=lambda: results.put(build(print).read_text())) for _ in range(3)
    ]
    for builder in builders:
        builder.start()
    for builder in builders:
        builder.join()
    assert [builder.exitcode for builder in builders] == [0] * 3
    assert [results.get() for _ in builders] == ["library\n"] * 3
    assert compiler.runs == 1


def test_a_killed_build_leaves_nothing_in_the_way(compiler):
    compiler.does('printf lib > "$output"; kill -KILL $PPID')
    builder = FORK.Process(target=build, args=[print])
    builder.start()
    builder.join()
    assert builder.exitcode == -signal.SIGKILL
    compiler.does('echo library > "$output"')
    library = build(print)
    assert library.read_text() == "library\n"
    assert not any(entry.is_dir() for entry in library.parent.iterdir())


def test_a_truncated_library_is_rebuilt(compiler):
    os.truncate(build(print), 3)
    assert build(print).read_text() == "library\n"
    assert compiler.runs == 2


def test_a_failed_compile_quotes_the_compiler(compiler):
    compiler.does("echo 'error: no such header' >&2; exit 1")
    with pytest.raises(BuildError, match="error: no such header"):
        build(print)


@pytest.mark.parametrize("chosen", ["", "no-such-compiler"])
def test_without_a_compiler_it_says_what_to_install(tmp_path, monkeypatch, chosen):
    monkeypatch.setenv("CXX", chosen)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BuildError, match=rf"{chosen}.*apt install g\+\+"):
        build(print)


def test_an_unwritable_cache_is_named(tmp_path):
    (tmp_path / "cache").write_text("a file, not a folder")
    with pytest.raises(BuildError, match=r"cannot write to the cache at .*FSDP_CONFORMANCE_CACHE"):
        build(print)
