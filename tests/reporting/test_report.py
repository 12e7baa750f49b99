"""The tables and report.html, rebuilt from raw files that may hold hostile text."""

import csv
import os
import shutil

import pytest

import llm_bench
from llm_bench.cli import execute
from tests.helpers import edit_info, found, need_program, planted, snapshot

HOSTILE = "=cmd|<img src=x onerror=document.title='hit'>$\\frac$ [a](http://b) @team"


def test_a_report_is_rebuilt_to_the_same_bytes(tmp_path, template):
    folder = shutil.copytree(template, tmp_path / template.name)
    before = snapshot(folder)
    for path in (*folder.glob("*.csv"), folder / "report.html"):
        path.unlink()
    assert execute(["report", str(folder)]) == 0
    assert snapshot(folder) == before


def test_different_settings_and_a_shared_device_are_flagged(tmp_path, template):
    planted(tmp_path, template, {1: [1, 1, 1]})
    for repeat, (start, threads) in enumerate([(0, 2), (5, 2), (20, 1)]):
        edit_info(
            tmp_path / f"runs/1-r{repeat}",
            lambda info, t=start, n=threads: info.update(started_at=t, ended_at=t + 10, settings={"threads": n}),
        )
    results = llm_bench.read(tmp_path)
    assert found(results, "shared_device")["run_id"].tolist() == ["1-r0", "1-r1"]
    assert "threads is 1, not 2" in found(results, "settings_differ")["detail"].item()


@pytest.fixture
def hostile(tmp_path, template):
    folder = planted(tmp_path / "experiment", template, {5: [1, 1.01, 0.99], 6: [2, 2.01, 1.98]})
    for run in folder.glob("runs/6-*"):
        edit_info(run, lambda info: (info.update(label=HOSTILE), info["config"]["backend"].update(model=HOSTILE)))
    llm_bench.report(folder)
    return folder


def test_a_users_text_is_no_formula_and_no_markup(hostile):
    execute(["compare", str(hostile), "--by", "backend.step_ms"])
    cells = {
        cell for path in hostile.glob("*.csv") for row in csv.reader(path.read_text().splitlines()) for cell in row
    }
    assert f"'{HOSTILE}" in cells and not [cell for cell in cells if cell.startswith("=")]
    assert not [
        mark for mark in ("<img", "](", "cmd|", "@team", "http://") if mark in (hostile / "comparison.md").read_text()
    ]


@pytest.mark.slow
def test_the_page_in_a_browser(hostile, tmp_path):
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = need_program("chromium")
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking "
        "disable-component-update disable-sync"
    )
    for flag in [
        *flags.split(),
        f"user-data-dir={tmp_path}/profile",
        "host-resolver-rules=MAP * ~NOTFOUND",
        *(["no-sandbox"] if os.geteuid() == 0 else []),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(need_program("chromedriver"))) as browser:
        browser.get((hostile / "report.html").as_uri())
        assert browser.title == "llm-bench: experiment"
        assert browser.find_element("css selector", "h2").text == "Side by side"
        lines = browser.find_element("id", "overview").text.splitlines()
        assert HOSTILE in lines[0]
        (decode,) = (line for line in lines if line.startswith("decode_latency"))
        assert "x2.00 [" in decode and decode.endswith("worse")
        assert browser.execute_script("return [...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert browser.get_log("browser") == []
        browser.set_window_size(500, 800)
        assert browser.execute_script("return document.documentElement.scrollWidth <= innerWidth")
