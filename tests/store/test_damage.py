"""Raw files that are cut, edited or too new. Damage is named and left out, and nothing else passes for damage."""

import csv
import gzip
import json
import shutil
import warnings

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm_bench
from llm_bench.config.options import flatten
from tests.helpers import DATA, edit_info, found, planted, printed, rows

VERSION_1_RUN = min(DATA.glob("experiment_v1/runs/*"))
RECORD_KEYS = list(flatten(json.loads((VERSION_1_RUN / "run.json").read_text()) | {"case": 0, "sizes": 0}))
MISSING = object()


@pytest.mark.parametrize("name", ["run.json", "trials.csv", "requests.csv", "chunks.csv.gz"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: b"\xff\x00junk\n" * 9]
)
def test_a_damaged_run_is_named_and_left_out(tmp_path, template, name, damage):
    path = planted(tmp_path, template, {1: [1, 1, 1]}) / "runs/1-r1" / name
    path.write_bytes(damage(path.read_bytes()))
    results = llm_bench.read(tmp_path)
    assert results.runs["status"].tolist() == ["ok", "damaged", "ok"]
    assert name in found(results, "run_damaged")["detail"].iloc[0]
    assert rows(results.summary, "ttft", "p50")["runs"].tolist() == [2]


def test_a_trial_that_was_half_written_is_ignored_and_the_rest_are_read(tmp_path, template):
    run = planted(tmp_path, template, {1: [1]}) / "runs/1-r0"
    edit_info(run, lambda info: info.update(status="running"))
    for name, tail in (
        ("requests.csv", b"9,99,1.0,1."),
        ("trials.csv", b"9,meas"),
        ("chunks.csv.gz", gzip.compress(b"99,0,5,1\n" * 50)[:20]),
    ):
        with (run / name).open("ab") as file:
            file.write(tail)
    results = llm_bench.read(tmp_path)
    assert (results.runs["status"][0], rows(results.summary, "requests_ok")["value"].item()) == ("interrupted", 4)


def test_a_newer_schema_is_refused_by_name(tmp_path, template):
    edit_info(planted(tmp_path, template, {1: [1]}) / "runs/1-r0", lambda info: info.update(schema_version=99))
    assert "Upgrade" in llm_bench.report(tmp_path).runs["error"][0]


@pytest.mark.parametrize("key", ["case_id", "hardware", "config", "simulated"])
def test_a_record_that_lacks_a_key_is_damaged_and_the_key_is_named(tmp_path, template, key):
    edit_info(planted(tmp_path, template, {1: [1, 1]}) / "runs/1-r0", lambda info: info.pop(key))
    runs = llm_bench.read(tmp_path).runs
    assert runs["status"].tolist() == ["damaged", "ok"] and key in runs["error"][0]


def test_a_bug_in_the_analysis_is_not_taken_for_damage(template, monkeypatch):
    monkeypatch.setattr("llm_bench.analysis.metrics.launch.prefill_end", lambda trial: {}["a bug"])
    with pytest.raises(KeyError, match="a bug"):
        llm_bench.read(template)


def assert_reads_or_is_damaged(experiment):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # numpy's, about the nonsense that it is given
        results = llm_bench.read(experiment)
        assert printed(results).endswith("report.html)")
    (status,) = results.runs["status"]
    assert status in ("ok", "damaged") and results.summary.empty == (status == "damaged")


@given(st.sampled_from(RECORD_KEYS), st.sampled_from([MISSING, None, "x", -1, 1e300, [], [[]], {}, {"a": {}}, True]))
@settings(max_examples=60)
def test_no_edit_of_the_record_makes_reading_raise(tmp_path_factory, key, value):
    experiment = tmp_path_factory.mktemp("record")

    def edit(info):
        *parents, last = key.split(".")
        for name in parents:
            info = info[name]
        if value is MISSING:
            del info[last]
        else:
            info[last] = value

    edit_info(shutil.copytree(VERSION_1_RUN, experiment / "runs/one"), edit)
    assert_reads_or_is_damaged(experiment)


@given(
    st.sampled_from(["trials.csv", "requests.csv", "facts.csv", "samples.csv"]),
    st.randoms(use_true_random=False),
    st.sampled_from(["", "x", "0", "-1", "0.5", "1e300", "nan", "inf", "[]", "{}", "9" * 30]),
)
@settings(max_examples=60)
def test_no_edit_of_a_cell_makes_reading_raise(tmp_path_factory, name, random, text):
    experiment = tmp_path_factory.mktemp("cell")
    path = shutil.copytree(VERSION_1_RUN, experiment / "runs/one") / name
    table = list(csv.reader(path.read_text().splitlines()))
    row = random.choice(table)
    row[random.randrange(len(row))] = text
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(table)
    assert_reads_or_is_damaged(experiment)


@pytest.mark.parametrize("decimals, status", [(2, "damaged"), (4, "damaged"), (7, "ok")])
@pytest.mark.parametrize("name", ["requests.csv", "trials.csv", "commands.csv"])
def test_a_file_that_was_saved_again_with_fewer_decimals_is_damaged(tmp_path, name, decimals, status):
    path = shutil.copytree(max(DATA.glob("experiment_v1/runs/*")), tmp_path / "runs/one") / name
    table = pd.read_csv(path, dtype=str, keep_default_na=False)
    times = [column for column in table if column.endswith("_s")]
    table[times] = table[times].map(lambda cell: cell and f"{float(cell):.{decimals}f}")
    table.to_csv(path, index=False, lineterminator="\r\n")
    assert llm_bench.read(tmp_path).runs["status"].item() == status
