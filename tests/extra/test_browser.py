"""The HTML report in Chromium."""

import os
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from samples import HOSTILE, run_hostile

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    return folder, run_hostile(folder).report


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    programs = [shutil.which(name) for name in ("chromium", "chromedriver")]
    assert all(programs), "install chromium and chromium-driver"
    options.binary_location = programs[0]
    for flag in FLAGS:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield driver


@pytest.fixture(params=[1280, 360], ids=["wide", "narrow"])
def page(browser, run, request):
    size = {"width": request.param, "height": 740, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get((run[0] / "page.html").as_uri())
    return browser


def every(page, selector):
    return page.find_elements(By.CSS_SELECTOR, selector)


def unfold(page):
    page.execute_script("for (const each of document.querySelectorAll('details')) each.open = true")


def test_the_verdict_and_its_device_come_first_and_nothing_overflows(page):
    assert every(page, "body")[0].text.startswith("not-conformant on sim (a simulated accelerator")
    unfold(page)
    root = "document.documentElement"
    assert page.execute_script(f"return {root}.scrollWidth <= {root}.clientWidth")


def test_a_librarys_words_stay_text_and_nothing_is_fetched(page):
    assert not every(page, "img, script, link, iframe")
    assert page.execute_script("return performance.getEntriesByType('resource')") == []
    assert HOSTILE in page.title
    assert HOSTILE in every(page, ".case.failed pre")[0].text


def test_a_failure_shows_its_clause_its_rank_and_its_command(page, run):
    failed = next(case for case in run[1]["cases"] if case["status"] == "failed")
    assert "must" in page.find_element(By.ID, f"clause-{failed['clause']}").text
    assert every(page, ".case.failed summary")[0].text == "rank 1"
    assert every(page, ".case.failed .command")[0].text == failed["command"]


def test_each_filter_shows_just_its_cases(page, run):
    unfold(page)
    for status in ("failed", "known-deviation", "unsupported", "passed", "all"):
        page.find_element(By.ID, f"show-{status}").click()
        wanted = [case for case in run[1]["cases"] if status in ("all", case["status"])]
        shown = {each.text for each in every(page, ".case > code") if each.is_displayed()}
        assert shown == {case["id"] for case in wanted} != set()
        clauses = [each for each in every(page, ".clause") if each.is_displayed()]
        assert len(clauses) == len({case["clause"] for case in wanted})


def test_bars_are_as_long_as_the_bytes(page, run):
    (case,) = [each for each in run[1]["cases"] if each["clause"] == "memory.below_ddp"]
    ours, ddp = (
        max(each["bytes"] for each in case["measurements"] if each["series"] == series)
        for series in ("memory", "ddp memory")
    )
    short, long = (
        max(bar.rect["width"] for bar in every(page, f"#memory i.{kind}"))
        for kind in ("library", "ddp")
    )
    assert short / long == pytest.approx(ours / ddp, abs=0.02)
    strips = every(page, "#traffic .strip")
    assert [len(every(strip, "i.reduced")) for strip in strips] == [5, 5]
