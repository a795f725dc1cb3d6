"""The nightly run, on a project whose environments only note that they ran."""

import subprocess
import sys

from support import ROOT, environment, wait_for

NIGHTLY = (sys.executable, ROOT / ".ci/nightly.py")
TOX = """
[tox]
env_list = check

[testenv]
skip_install = true
allowlist_externals = sh
set_env = VIRTUALENV_NO_SEED = 1
commands =
    sh -c "echo {env_name} >> .tox/ran; test ! -e .tox/{env_name}-fails"
    sh -c "while test -e .tox/{env_name}-waits; do sleep 0.1; done"

[testenv:{check,one,two}]
"""


def test_it_resumes_and_forgets_results_of_other_files(tmp_path):
    def nightly(*arguments):
        (ran := tmp_path / ".tox/ran").write_text("")
        command = [*NIGHTLY, *arguments]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment(), text=True, capture_output=True
        )
        return done.returncode, ran.read_text().split(), done.stdout + done.stderr

    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    (tmp_path / ".tox").mkdir()
    for name, text in {"tox.ini": TOX, ".gitignore": ".tox\nreports", ".tox/one-fails": ""}.items():
        (tmp_path / name).write_text(text)

    code, ran, said = nightly()
    assert (code, ran) == (1, ["one", "two"]), said
    assert "FAILED" in said
    assert "see reports/nightly/one.log" in said

    (tmp_path / ".tox/one-fails").unlink()
    (tmp_path / "README.md").write_text("A change to the manual.")
    assert nightly()[:2] == (0, ["one"])
    assert nightly("two", "--again")[:2] == (0, ["two"])

    (tmp_path / "source.py").write_text("")
    code, ran, said = nightly("--status")
    assert (code, ran, said.count("not run on these files")) == (1, [], 2)
    assert nightly("check")[:2] == (2, [])

    (tmp_path / ".tox/two-waits").write_text("")
    running = subprocess.Popen(NIGHTLY, cwd=tmp_path, env=environment())
    wait_for(lambda: "two" in (tmp_path / ".tox/ran").read_text())
    assert nightly()[:2] == (2, [])
    running.terminate()
    assert running.wait(60) == 1
    (tmp_path / ".tox/two-waits").unlink()
    assert nightly()[:2] == (0, ["two"])
