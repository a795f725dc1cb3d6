"""Each way to install gives a working suite: in a clean environment, in a vendor's repository."""

import json
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

from support import ROOT, SUITE, environment, write

OWN_TESTS = """
    import models, suites

    def test_plain(answer):
        assert (answer, models.WHOSE, suites.WHOSE) == (42, "vendor", "vendor")

    def test_on_ranks(fsdp_world, answer):
        test_plain(fsdp_world.gather(answer)[1])
"""
CONFTEST = """
    import pytest

    @pytest.fixture
    def answer():
        return 42
"""
CLAUSES = "--fsdp-clause=wrap.*,sync.*,memory.below_ddp,generated.*"


def run(*command, cwd, env=None):
    done = subprocess.run(
        command, cwd=cwd, env=environment(env), text=True, capture_output=True, timeout=1800
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ids(path):
    return [case["id"] for case in json.loads(path.read_text())["cases"]]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The checkout's files, committed or not, as a wheel, as an sdist and as a git URL."""
    folder = tmp_path_factory.mktemp("sources")
    run("git", "init", "clone", cwd=folder)
    run("git", "--git-dir", folder / "clone/.git", "--work-tree", ROOT, "add", "--all", cwd=ROOT)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    run("git", *author, "commit", "--message=all", cwd=folder / "clone")
    run("git", "reset", "--hard", cwd=folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder, "clone", cwd=folder)
    (wheel,), (sdist,) = folder.glob("*.whl"), folder.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{(folder / 'clone').as_uri()}"}


@pytest.fixture(scope="module")
def ids_here(tmp_path_factory):
    report = tmp_path_factory.mktemp("here") / "report.json"
    run(sys.executable, "-m", "pytest", *SUITE, CLAUSES, f"--fsdp-report={report}", cwd=ROOT)
    return ids(report)


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_the_main_job_runs_in_a_vendors_repository(tmp_path, sources, ids_here, kind):
    venv.create(tmp_path / "env", with_pip=True)
    programs, repository = tmp_path / "env/bin", tmp_path / "vendor"
    torch = f"torch=={version('torch').partition('+')[0]}"
    run(programs / "pip", "install", "--no-compile", torch, sources[kind], cwd=tmp_path)
    for package in ("models", "suites"):
        (repository / package).mkdir(parents=True)
        write(repository / package, __init__="WHOSE = 'vendor'")
    write(repository, conftest=CONFTEST, test_own=OWN_TESTS)
    env = {"FSDP_CONFORMANCE_CACHE": str(tmp_path / "cache")}

    def there(program, *args):
        return run(programs / program, *args, cwd=repository, env=env)

    unused = there("pytest", "-k", "plain")
    assert "1 passed" in unused
    assert "FSDP" not in unused

    options = ["--fsdp-impl=torch", "--fsdp-report=report.json", "--fsdp-html=page.html"]
    # Among these clauses is one that FSDP1 is known to fail, `wrap.tied_across_units`.
    assert "verdict: not-conformant on sim" in there("fsdp-conformance", "run", CLAUSES, *options)
    assert list((tmp_path / "cache").glob("*/*.so"))
    assert ids(repository / "report.json") == ids_here
    assert "Memory against DDP" in (repository / "page.html").read_text()

    together = ["test_own.py", "--pyargs", "fsdp_conformance.suites", "-k", "own or gradient_mean"]
    output = there("pytest", "-v", *together, *options)
    assert "test_plain PASSED" in output
    assert "test_on_ranks[w2] PASSED" in output
    assert any(each.startswith("train.gradient_mean[") for each in ids(repository / "report.json"))
