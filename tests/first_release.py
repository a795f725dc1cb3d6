"""The first release, taken from the history and installed into a folder."""

import subprocess
import sys
from pathlib import Path

COMMIT = "142174a"


def unpack(folder):
    """Its sources. Returns their folder."""
    sources, root = folder / "sources", Path(__file__).resolve().parent.parent
    sources.mkdir()
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=root)
    subprocess.run(["tar", "-x", "-C", sources], input=archive, check=True)
    return sources


def install(project, folder):
    """Returns the variables under which Python takes it for the installed one."""
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", folder, project], check=True)
    return {"PYTHONPATH": str(folder)}
