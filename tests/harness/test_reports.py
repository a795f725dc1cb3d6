"""What a run leaves behind, and the commands that read it."""

import copy
import json
import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import jsonschema
import pytest

from fsdp_conformance.harness.cli import main
from fsdp_conformance.harness.report.model import LARGEST, json_schema
from samples import HOSTILE, run_hostile
from support import ROOT, SUITE, environment, run_pytest, write

SCHEMA = ROOT / "docs/report.schema.json"
IMPL = "--fsdp-impl=tinyfsdp"


@pytest.fixture(scope="module")
def halves(tmp_path_factory):
    """A whole run on the example, split over two runners."""
    folder = tmp_path_factory.mktemp("halves")
    for name, areas in (("a", "[a-m]*"), ("b", "[!a-m]*")):
        run = run_pytest(folder, *SUITE, IMPL, f"--fsdp-clause={areas}")
        assert (run.code, run.report["verdict"]) == (0, "incomplete"), run.output
        (folder / "report.json").rename(folder / f"{name}.json")
    return folder / "a.json", folder / "b.json"


@pytest.fixture(scope="module")
def merged(halves):
    path = halves[0].with_name("whole.json")
    assert main(["merge", *map(str, halves), "-o", str(path)]) == 0
    return json.loads(path.read_text())


@pytest.fixture
def whole(merged):
    return copy.deepcopy(merged)


@pytest.fixture
def call(tmp_path, capfd, monkeypatch):
    """Run a command, with each report among its arguments put into a file."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        words = []
        for number, arg in enumerate(args):
            if isinstance(arg, dict):
                Path(f"{number}.json").write_text(json.dumps(arg))
            words.append(f"{number}.json" if isinstance(arg, dict) else str(arg))
        return main(words), "".join(capfd.readouterr())

    return run


def first(report, **values):
    return next(case for case in report["cases"] if values.items() <= case.items())


def test_the_published_schema_is_current_and_holds_old_and_new_reports(whole):
    assert SCHEMA.read_text() == json_schema(), "run: fsdp-conformance schema > " + str(SCHEMA)
    validator = jsonschema.Draft202012Validator(json.loads(SCHEMA.read_text()))
    validator.check_schema(validator.schema)
    for stored in Path(__file__).with_name("stored").glob("report-*.json"):
        validator.validate(json.loads(stored.read_text()))
    validator.validate(whole)
    assert "meets freed parameters" in whole["deviations"][0]["reason"]
    whole["cases"][0]["status"] = "fine"
    assert not validator.is_valid(whole)


def test_merged_halves_verify_as_conformant_and_one_half_does_not(call, halves, whole):
    assert (whole["verdict"], whole["incomplete"]) == ("conformant", [])
    code, said = call("verify", whole, "--require-conformant")
    assert code == 0
    assert "verdict: conformant on sim" in said
    assert len(re.findall(r"ran from 2\S+ to 2\S+: pytest .*--fsdp-clause", said)) == 2
    code, said = call("verify", halves[0])
    assert code == 1
    assert "cases are missing: wrap." in said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda r: r["cases"].remove(first(r, level="core")), "1 case is missing"),
        (lambda r: r["cases"].append(r["cases"][0]), "listed twice"),
        (lambda r: first(r, level="core").update(status="failed"), "cases give `not-conformant`"),
        (lambda r: first(r, level="core").update(status="not-run"), "cases give `incomplete`"),
        (lambda r: first(r, level="core").update(level="recommended"), "another clause or level"),
        (lambda r: first(r, level="core").update(status="unsupported"), "without cause"),
        (lambda r: r["implementation"]["capabilities"].append("hybrid"), "without cause: hybrid."),
        (lambda r: r["environment"].update(world_sizes=[2, 3]), "cases are missing"),
        (lambda r: r["profiles"][5].update(status="met"), "cases give `not-offered`"),
        (lambda r: r["findings"].pop(), "not in the findings"),
        (lambda r: first(r, profile="training").update(profile=None), "under another profile"),
        (lambda r: r.update(spec_version="9"), "follows specification 9"),
    ],
)
def test_verify_rejects_a_doctored_report(call, whole, change, said):
    change(whole)
    code, output = call("verify", whole)
    assert code == 1
    assert said in output


NEWER_FIELDS = {
    *("gaps", "traits", "waivers", "auto_device", "device_plugin", "avoid"),
    *("error_kind", "avoided", "shared_devices", "caching_allocator", "runs"),
}


def as_first_released(report):
    def older(fields):
        dropped = NEWER_FIELDS | ({"undeclared"} if "status" in fields else set())
        return {key: value for key, value in fields.items() if key not in dropped}

    return json.loads(json.dumps(report), object_hook=older)


def test_reports_without_the_newer_fields_still_verify_and_merge(call, whole, halves):
    old = as_first_released(whole)
    assert call("verify", old, "--require-conformant")[0] == 0
    old["implementation"]["capabilities"].append("hybrid")
    assert "without cause: hybrid." in call("verify", old)[1]
    parts = [as_first_released(json.loads(half.read_text())) for half in halves]
    assert call("merge", *parts, "-o", "out.json")[0] == 0
    for case in whole["cases"]:
        case.update(error_kind="", avoided=[])  # An older report does not tell these.
    assert json.loads(Path("out.json").read_text()) == whole | {"runs": []}


def test_verify_and_merge_go_by_fields_and_not_by_words(call, whole, halves):
    case = first(whole, status="unsupported", refused=False)
    said, case["message"] = case["message"], "in other words"
    assert call("verify", whole)[0] == 0
    case.update(message=said, undeclared=[])
    assert "without cause" in call("verify", whole)[1]

    half = json.loads(halves[0].read_text())
    half["gaps"] = [
        {"kind": "accident", "text": "a node skipped"},
        {"kind": "filtered", "text": "-k"},
    ]
    half["incomplete"] = [gap["text"] for gap in half["gaps"]]
    call("merge", half, "-o", "out.json")
    assert json.loads(Path("out.json").read_text())["incomplete"][:-1] == ["a node skipped"]


@pytest.mark.rare
def test_the_verdict_names_a_waiver_and_misses_no_trait(tmp_path):
    library = """
    from fsdp_conformance.harness import Capability
    from tinyfsdp.adapter import TinyAdapter

    class Waives(TinyAdapter):
        capabilities = {Capability.GRADIENT_BUFFER, Capability.FREES_ROOT}
    """
    write(tmp_path, waives=library, test_one="def test(fsdp_world): pass")
    run = run_pytest(tmp_path, "--fsdp-impl=waives.py:Waives", "--fsdp-device=cpu")
    declared = run.report["implementation"]
    assert (declared["traits"], declared["waivers"]) == (["frees_root"], ["gradient_buffer"])
    assert "waivers that loosen a bound: gradient_buffer" in run.output
    assert ("cpu_offload" in run.output, "flat_layout" in run.output) == (True, False)


def test_verify_can_require_that_the_hardware_ran_all(call, whole):
    first(whole, level="core")["status"], whole["verdict"] = "not-run", "incomplete"
    assert "says `met` of the profile training" in call("verify", whole)[1]
    whole["profiles"][0]["status"] = "incomplete"
    assert call("verify", whole)[0] == 0
    code, said = call("verify", whole, "--require-complete")
    assert code == 1
    assert "1 required case could not run" in said


def test_merge_keeps_a_failure_over_a_pass_and_a_pass_over_no_result(call, whole):
    other = copy.deepcopy(whole)
    other["cases"][0]["status"], other["cases"][1]["status"] = "failed", "not-run"
    for order in ((whole, other), (other, whole)):
        assert call("merge", *order, "-o", "out.json")[0] == 0
        report = json.loads(Path("out.json").read_text())
        assert (report["verdict"], report["incomplete"]) == ("not-conformant", [])


def test_merge_says_why_cases_are_missing(call, halves):
    half = json.loads(halves[0].read_text())
    half["incomplete"] += ["node 1 was lost", "1 required case skipped"]
    code, said = call("merge", half, "-o", "out.json")
    lost, lacking = json.loads(Path("out.json").read_text())["incomplete"]
    assert (code, lost) == (0, "node 1 was lost")
    assert re.match(r"no part has \d+ of the cases, such as \w+\.", lacking), said


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda r: first(r, level="core").update(status="unsupported"), "without cause"),
        (lambda r: r["implementation"].update(adapter="mine.py:Other"), "differ in the adapter"),
    ],
)
def test_merge_does_not_launder_a_part(call, whole, change, said):
    other = copy.deepcopy(whole)
    change(other)
    code, output = call("merge", whole, other, "-o", "out.json")
    assert (code, Path("out.json").exists()) == (4, False)
    assert said in output


@pytest.mark.parametrize("command", [["results"], ["html", "-o", "x.html"]])
def test_a_verdict_that_the_cases_contradict_is_not_repeated(call, whole, command):
    first(whole, level="core")["status"] = "failed"
    code, said = call(*command, whole)
    assert code == 4
    assert "its cases give `not-conformant`" in said


@pytest.mark.parametrize("count", [0, 3])
def test_a_few_cases_are_never_shown_as_conformant(call, whole, count):
    whole["cases"] = whole["cases"][:count]
    for command in (["results"], ["html", "-o", "x.html"]):
        code, said = call(*command, whole)
        assert (code, "cases are missing" in said) == (4, True)
    assert "does not hold" in call("compare", whole, whole)[1]


def test_a_few_cases_that_fail_are_shown_as_a_part(call, whole):
    whole.update(
        cases=[first(whole, level="core") | {"status": "failed"}], verdict="not-conformant"
    )
    assert "not-conformant; the run was filtered" in call("results", whole)[1]


def test_a_profile_is_never_shown_or_merged_as_met_on_a_reports_word(call, whole):
    whole["verdict"] = "not-conformant"
    first(whole, profile="training")["status"] = "crashed"  # With no effect, and in no finding.
    whole["cases"].remove(first(whole, profile="memory"))
    assert "| training | not-met |\n| memory | incomplete |" in call("results", whole)[1]
    assert call("merge", whole, "-o", "out.json")[0] == 0
    assert json.loads(Path("out.json").read_text())["profiles"][0]["status"] == "not-met"


def test_verify_can_require_profiles(call, whole):
    gates = ("training,memory", "training,offload", "")
    assert [call("verify", whole, f"--require-profile={each}")[0] for each in gates] == [0, 1, 4]


def test_verify_lists_the_refusals(call, whole):
    case = first(whole, level="optional", status="passed")
    case.update(status="unsupported", refused=True, message="not today")
    whole["profiles"][0]["status"] = "not-met"
    assert f"refused: {case['clause']}: not today" in call("verify", whole)[1]


@pytest.mark.parametrize(
    ("better", "worse"),
    [("known-deviation", "crashed"), ("unsupported", "known-deviation"), ("error", "hung")],
)
def test_compare_finds_a_case_that_goes_more_wrong(call, whole, better, worse):
    later = copy.deepcopy(whole)
    whole["cases"][0]["status"], later["cases"][0]["status"] = better, worse
    code, said = call("compare", whole, later, "--fail-on-regression")
    assert code == 1
    assert f"{better} → {worse}" in said
    assert call("compare", later, whole, "--fail-on-regression")[0] == 0


def test_an_output_keeps_its_mode_and_may_be_a_device_but_no_circular_link(call, whole):
    Path("x.html").touch(0o600)
    Path("loop").symlink_to("loop")
    codes = [call("html", whole, "-o", path)[0] for path in ("x.html", os.devnull, "loop")]
    assert codes == [0, 0, 4]
    assert Path("x.html").stat().st_mode & 0o777 == 0o600


def test_a_draft_from_a_part_of_a_run_names_only_the_cases_that_were_seen(call, halves):
    half = json.loads(halves[0].read_text())
    half["cases"] = [half["cases"][0] | {"status": "failed", "message": "wrong"}]
    assert f'case = ["{half["cases"][0]["id"]}"]' in call("draft-expect", half)[1]


def test_merge_refuses_other_runs_and_spares_its_inputs(call, whole):
    other = copy.deepcopy(whole)
    other["environment"]["device"] = "cuda"
    code, said = call("merge", whole, other, "-o", "out.json")
    assert (code, Path("out.json").exists()) == (4, False)
    assert "differ in the device" in said
    assert "also an input" in call("merge", whole, "-o", "1.json")[1]


@pytest.mark.parametrize("status", ["failed", "known-deviation", "unsupported", "absent"])
def test_compare_finds_each_way_of_no_longer_passing(call, whole, status):
    later = copy.deepcopy(whole)
    case = first(later, status="passed")
    case["status"] = status
    later["cases"] = [each for each in later["cases"] if each["status"] != "absent"]
    assert call("compare", whole, later)[0] == 0
    code, said = call("compare", whole, later, "--fail-on-regression")
    assert code == 1
    assert f"{case['id']}: passed → {status}" in said
    assert case["clause"] in said.partition("clauses that differ")[2]
    assert call("compare", later, whole, "--fail-on-regression")[0] == 0


@pytest.mark.parametrize("command", [["verify"], ["compare", "x.json"], ["merge", "-o", "y"]])
def test_a_bad_file_gets_its_cause(call, whole, command):
    text = json.dumps(whole)
    files = {
        "cut short": text[: len(text) // 2],
        "not a report of this suite: Object missing required field": '{"tests": []}',
        "'fine' - at `$.cases[0].status`": text.replace('"status": "passed"', '"status": "fine"'),
        "needs a newer release": '{"schema": 2}',
        "too large": "",
    }
    for cause, content in files.items():
        Path("x.json").write_text(content)
        if not content:
            os.truncate("x.json", LARGEST + 1)
        code, said = call(*command, "x.json")
        assert code == 4
        assert "x.json" in said
        assert cause in said


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_loads_after_an_editor_has_saved_it(call, whole, encoding):
    Path("x.json").write_text(json.dumps(whole, indent=2), encoding, newline="\r\n")
    assert call("results", "x.json")[0] == 0


def test_a_report_from_before_the_page_becomes_one(call):
    assert (
        call("html", Path(__file__).with_name("stored") / "report-1.json", "-o", "x.html")[0] == 0
    )
    assert "This run measured none" in Path("x.html").read_text()


def test_every_output_keeps_a_librarys_words_as_text(tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("earlier step\n")
    run = run_hostile(tmp_path, "--junitxml=junit.xml", env={"GITHUB_STEP_SUMMARY": str(summary)})
    failed = first(run.report, status="failed")
    assert HOSTILE in failed["message"]
    assert failed["command"].startswith(f"fsdp-conformance run '--fsdp-clause={failed['id']}'")

    cases = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    properties = [{p.get("name"): p.get("value") for p in case.iter("property")} for case in cases]
    (found,) = [each for each in properties if each["fsdp_case"] == failed["id"]]
    assert [found[f"fsdp_{key}"] for key in ("clause", "status", "ranks")] == [
        failed["clause"],
        "failed",
        "1",
    ]

    markdown, page = summary.read_text(), (tmp_path / "page.html").read_text()
    assert markdown.startswith("earlier step\n\n## FSDP conformance: not-conformant on sim")
    for text in (markdown, page):
        assert "onerror" in text
        assert "<img" not in text


@pytest.mark.rare
@pytest.mark.parametrize("path", ["file/page.html", ".", "report.json"])
def test_a_page_that_would_be_lost_is_refused_before_the_run(tmp_path, path):
    (tmp_path / "file").touch()
    run = run_pytest(tmp_path, *SUITE, IMPL, f"--fsdp-html={path}")
    assert (run.code, run.report) == (4, None)
    assert "--fsdp-html: " in run.output


@pytest.mark.rare
def test_the_xml_may_not_replace_another_file_of_the_run(tmp_path):
    (tmp_path / "known.toml").write_text("format = 1")
    run = run_pytest(tmp_path, *SUITE, IMPL, "--fsdp-expect=known.toml", "--junitxml=known.toml")
    assert (run.code, (tmp_path / "known.toml").read_text()) == (4, "format = 1")


@pytest.mark.rare
def test_other_tests_neither_stand_for_a_verdict_nor_replace_the_report(tmp_path):
    write(tmp_path, test_plain="def test(): pass")
    refused = plain_pytest(tmp_path, "--fsdp-require-conformant")
    assert refused.returncode == 4
    assert "reports and verdicts need a library" in refused.stderr
    (tmp_path / "pytest.ini").write_text("[pytest]\nfsdp_impl = tinyfsdp\nfsdp_report = kept.json")
    (tmp_path / "kept.json").write_text("a whole run")
    assert plain_pytest(tmp_path).returncode == 0
    assert (tmp_path / "kept.json").read_text() == "a whole run"


def plain_pytest(directory, *args):
    words = [sys.executable, "-m", "pytest", *args]
    return subprocess.run(words, cwd=directory, env=environment(), text=True, capture_output=True)


@pytest.mark.rare
def test_another_try_does_not_erase_a_fault(tmp_path):
    write(
        tmp_path,
        test_mine="""
            from pathlib import Path
            from fsdp_conformance.harness import Level, clause, world_size

            @clause("mine.flaky", Level.CORE)
            @world_size(1)
            def test_flaky(fsdp_world):
                "It must work."
                if not Path("seen").exists():
                    Path("seen").touch()
                    raise ValueError("a race")
        """,
        test_broken="import nowhere",
    )
    run = run_pytest(tmp_path, IMPL, "--reruns=1", "--continue-on-collection-errors")
    assert run.statuses == {"mine.flaky[w1]": "failed"}
    assert "ranks will start slowly" not in run.output
    assert "mine.flaky[w1] is `passed` on another try" in run.output
    assert run.report["incomplete"] == ["a file could not be collected"]
    assert run_pytest(tmp_path, IMPL, "test_mine.py").code == 0
    (tmp_path / "seen").unlink()
    assert run_pytest(tmp_path, IMPL, "--reruns=1", "test_mine.py").code == 1
