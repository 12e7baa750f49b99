"""The tables and report.html, rebuilt from raw files that may hold hostile text."""

import csv
import shutil

import pytest

import llm_bench
from llm_bench.cli import execute
from tests.helpers import edit_info, found, planted, snapshot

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
