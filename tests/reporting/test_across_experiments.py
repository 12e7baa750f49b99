"""Tags, the table of requests, and several experiments on one page."""

import pandas as pd
import pytest

import llm_bench
from llm_bench.cli import execute
from llm_bench.experiment.folder import Changes
from llm_bench.experiment.sweep import compose
from tests.helpers import edit_info, figure, in_process, planted, rows, said, snapshot, spec_of
from tests.reporting.experiments import lossy_sweep
from tests.virtual import VirtualEngine


@pytest.mark.parametrize("commit", ["0012345", "12e3456", "true", "feature/a b=c"])
def test_a_tag_stays_as_it_was_written_and_changes_no_id(commit):
    tagged = spec_of(f"tags.commit={commit}")
    assert tagged.config["tags"] == {"commit": commit} and tagged.run_id == spec_of().run_id


def test_tags_are_columns_and_another_value_is_another_experiment(tmp_path):
    results = in_process(tmp_path, "tags.commit=abc", "scenario.iterations=1", backend=VirtualEngine())
    for table in (results.summary, results.metrics, results.runs, results.requests):
        assert set(table["tags.commit"]) == {"abc"}
    later = spec_of("tags.commit=def", "scenario.iterations=1", "backend.no_weights=true")
    assert ("tags.commit", "abc", "def") in Changes([later]).since(results.records.values())


def test_a_swept_tag_gives_cases_of_the_same_work():
    first, second = compose("default", None, ["tags.side=a,b"], multirun=True).launches
    assert first.case_id == second.case_id and first.run_id != second.run_id


def test_the_stored_command_has_no_secret_and_no_folder():
    overrides = ["backend=openai", "backend.headers={X-Team:s3cr3t}", "backend.base_url=http://me:pw@127.0.0.1:9"]
    (launch,) = compose("default", None, [*overrides, "scenario.batch_size=[1,2]", "output_dir=a"], False).launches
    assert launch.command == (
        "llm-bench backend=openai 'backend.headers=<redacted>' 'backend.base_url=<redacted>' "
        "'scenario.batch_size=[1,2]'"
    )


def test_the_table_of_requests_has_labels_and_no_latency_for_a_failure(tmp_path):
    results = lossy_sweep(tmp_path)
    table = results.requests
    assert table.groupby(["label", "rate"]).size().to_dict() == {
        (f"timeout_s={limit}", rate): 40 for limit in (30, 0.35) for rate in (5, 100)
    }
    queued = table.query("label == 'timeout_s=30' and rate == 100 and repeat == 1")
    assert queued["ttft"].tolist() == pytest.approx([0.04 + 0.09 * place for place in range(20)], abs=1e-6)
    assert queued["tpot"].tolist() == pytest.approx([0.01] * 20, abs=1e-6)
    assert table[["ttft", "tpot", "e2e_latency"]].isna().all(axis=1).tolist() == (table["status"] != "ok").tolist()


def test_each_request_of_a_file_knows_its_line(tmp_path, model):
    (tmp_path / "trace.csv").write_text("start_s,input_len,output_len\n2,30,2\n\n0,10,2\n1,20,2\n")
    keys = "scenario=serve", "workload=file", f"workload.path={tmp_path}/trace.csv"
    table = in_process(tmp_path / "out", *keys, backend=VirtualEngine(model=str(model))).requests
    assert table[["source_line", "prompt_tokens"]].values.tolist() == [[4, 10], [5, 20], [2, 30]]


@pytest.fixture
def two(tmp_path, template):
    return [
        planted(tmp_path / name, template, {1: stretches})
        for name, stretches in (("old", [1, 1.01, 0.99]), ("new", [2, 2.02, 1.98]))
    ]


def test_two_experiments_of_one_case_are_compared_and_not_pooled(two, tmp_path, template):
    before = [snapshot(folder) for folder in two]
    results = llm_bench.report(*two, output=tmp_path / "both")
    assert said(results).startswith("new is slower than old, with output_throughput 50% lower")
    ttft = rows(pd.read_csv(tmp_path / "both/summary.csv"), "ttft", "p50")
    usual = figure(llm_bench.read(template), "ttft", "p50")
    assert ttft[["experiment", "runs"]].values.tolist() == [["old", 3], ["new", 3]]
    assert (
        ttft["value"].tolist() == pytest.approx([usual, 2 * usual]) and [snapshot(folder) for folder in two] == before
    )
    assert results.requests.groupby("label").size().to_dict() == {"old": 12, "new": 12}


def test_experiments_of_other_work_get_no_ratio(two, tmp_path):
    for run in two[1].glob("runs/*"):
        edit_info(run, lambda info: info["case"].update({"workload.temperature": 1}))
    text = said(llm_bench.report(*two, output=tmp_path / "both"))
    assert "is not known (workload.temperature" in text and "x0.5" not in text


def test_no_experiments_tables_are_overwritten(two, capsys):
    assert execute(["report", *map(str, two), "--output", str(two[0])]) == 2 == execute(["report", *map(str, two)])
    assert "holds an experiment" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["hydra.job.env_set={HF_TOKEN:s3cr3t}", "hydra.job.env_set.MY_PASSWORD=s3cr3t"])
def test_a_secret_among_hydras_own_keys_is_not_stored(setting):
    (launch,) = compose("default", None, [f"+{setting}"], False).launches
    assert "s3cr3t" not in launch.command and "<redacted>" in launch.command
