"""Each known deviation shows without the harness.

A script's docstring says what rank 0 prints, in lines such as `Shows on 2 ranks: text` or
`Shows on 2 ranks with torch <2.16: text`. Outside those versions the text must not show.
Those of other libraries lie in folders, and run where FSDP_LIBRARY names the folder.
"""

import ast
import functools
import multiprocessing
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from packaging.specifiers import SpecifierSet
from packaging.version import Version

FOLDER = Path(__file__).with_name("reproductions") / os.environ.get("FSDP_LIBRARY", "")
SCRIPTS = sorted(FOLDER.glob("[!_]*.py"))
SHOWS = re.compile(r"^Shows on (\d+) ranks?(?: with torch ([^:]+))?: (.+)$", re.MULTILINE)

# The ranks are forks of a server that has imported torch and nothing of this project's.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])


def claims(script):
    return SHOWS.findall(ast.get_docstring(ast.parse(script.read_text())))


def run_rank(script, rank, size, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    with open(f"{directory}/{rank}.txt", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = [str(script), str(rank), str(size), f"{directory}/store"]
    sys.path.insert(0, str(script.parent))
    runpy.run_path(str(script), run_name="__main__")


@functools.cache
def printed(script, size):
    with tempfile.TemporaryDirectory() as directory:
        ranks = [
            PROCESSES.Process(target=run_rank, args=(script, rank, size, directory))
            for rank in range(size)
        ]
        try:
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(180)
            codes = [rank.exitcode for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()
        outputs = [Path(directory, f"{rank}.txt").read_text() for rank in range(size)]
    assert codes == [0] * size, "\n".join(outputs)
    return outputs[0]


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_the_library_alone_shows_the_deviation(script):
    assert claims(script)
    assert "fsdp_conformance.harness" not in script.read_text()
    for size, versions, text in claims(script):
        holds = SpecifierSet(versions).contains(Version(torch.__version__).base_version)
        output = printed(script, int(size))
        assert (text in output) == holds, output
