"""wide.csv, --json and `percentiles`: the figures as scripts take them."""

import json

import numpy as np
import pandas as pd
import pytest

import llm_bench
from llm_bench.cli import execute
from llm_bench.store.manifest import Criteria, GateRecord, Manifest
from tests.helpers import QUIET, edit_info, figure, in_process, own, planted, rows, said
from tests.nights import nights
from tests.reporting.experiments import STEADY, capacity_sweep, lossy_sweep, rate_curve, swept
from tests.virtual import VirtualEngine


@pytest.fixture(scope="module")
def curve(tmp_path_factory):
    return rate_curve(tmp_path_factory.mktemp("curve"))


def test_a_row_has_its_points_overall_figures_and_those_of_its_launch(curve):
    wide = curve.wide.set_index("rate")
    assert list(wide.index) == [2, 5, 8, 20] and wide["load_time"].notna().all()
    assert wide["ttft_p50"].tolist() == pytest.approx([0.04, 0.04, 0.04, 0.04 + 0.05 * 49.5])
    assert wide["output_throughput"].tolist() == rows(curve.summary, "output_throughput")["value"].tolist()


def test_parts_and_probes_are_no_rows_and_a_doubtful_figure_is_named(tmp_path):
    searches, lossy = capacity_sweep(tmp_path / "a").wide, lossy_sweep(tmp_path / "b").wide
    assert searches["label"].tolist() == ["seed=1", "seed=4", "seed=2"] and searches["max_rate"].notna().all()
    assert lossy["note"].notna().tolist() == (lossy["requests_failed"] > 0).tolist() == [False, False, False, True]
    assert "successes only: ttft" in lossy["note"].iloc[-1]


def test_a_stored_result_gets_any_percentile_that_it_has_the_requests_for(curve, capsys):
    assert execute(["report", str(curve.output_dir), "percentiles=[75,99.9]"]) == 0
    summary, wide = (pd.read_csv(curve.output_dir / f"{name}.csv") for name in ("summary", "wide"))
    ttft = rows(summary, "ttft", rate=20).set_index("stat")
    assert list(ttft.index) == ["mean", "p75", "p99.9", "max"] and "ttft p99 is" in capsys.readouterr().out
    assert ttft["value"]["p75"] == wide["ttft_p75"].iloc[-1] == pytest.approx(0.04 + 0.05 * 99 * 0.75)
    assert np.isnan(ttft["value"]["p99.9"]) and "100 samples, and needs 1,000" in ttft["note"]["p99.9"]
    assert figure(curve, "ttft", "p95", rate=20) == pytest.approx(0.04 + 0.05 * 99 * 0.95)
    with pytest.raises(llm_bench.UsageError, match="bad value percentiles"):
        llm_bench.read(curve.output_dir, percentiles=[0.5, 0.99])


def test_a_lasting_load_has_no_p95_from_under_20_requests(tmp_path):
    few = in_process(tmp_path, *STEADY, "scenario.num_requests=19", "scenario.rate=1", backend=VirtualEngine())
    assert np.isnan(figure(few, "ttft", "p95")) and figure(few, "ttft", "p90") == pytest.approx(0.04)


def test_compare_computes_the_percentile_that_it_is_asked_to_judge(tmp_path, template):
    planted(tmp_path, template, {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    table = llm_bench.compare(tmp_path, by="backend.step_ms", metrics=["e2e_latency:p75"]).table
    assert table[["stat", "ratio", "verdict"]].values.tolist() == [["p75", pytest.approx(2, rel=1e-3), "regression"]]


def test_a_history_computes_the_percentile_that_it_is_asked_to_follow(tmp_path, template):
    found = llm_bench.history(nights(tmp_path, template, [1, 1.01]), metrics=["e2e_latency:p75"])
    assert set(found.table["stat"]) == {"p75"} and found.table["value"].notna().all()


def test_other_percentiles_leave_a_gate_the_one_that_it_judged(tmp_path, template):
    planted(tmp_path, template, {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    gate = GateRecord("backend.step_ms", Criteria(metrics=("e2e_latency:p75",)), 0.025, 0.05)
    Manifest(id="a", runs=sorted(run.name for run in tmp_path.glob("runs/*")), gate=gate).write(tmp_path)
    assert {"ttft_p60", "ttft_p75"} < set(llm_bench.report(tmp_path, percentiles=[60]).wide)
    assert pd.read_csv(tmp_path / "comparison.csv")[["stat", "verdict"]].values.tolist() == [["p75", "regression"]]


def test_a_baseline_may_have_a_unit(tmp_path, template):
    planted(tmp_path, template, {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    table = llm_bench.compare(tmp_path, by="backend.step_ms", baseline="6ms", metrics=["e2e_latency"]).table
    assert table["ratio"].tolist() == [pytest.approx(0.5, rel=1e-3)]


def test_a_launch_that_cannot_be_read_shows_in_the_status(tmp_path, template):
    planted(tmp_path, template, {5: [1, 1.01], 6: [2, 2.02], 7: [3]})
    for run_id in ("6-r1", "7-r0"):
        (tmp_path / "runs" / run_id / "run.json").write_text("{")
    wide = llm_bench.read(tmp_path).wide
    assert wide[["status", "runs"]].values.tolist() == [["ok", 2], ["damaged", 1], ["damaged", 0]]


def test_json_is_all_that_a_command_prints_and_other_percentiles_measure_nothing_again(tmp_path, capsys):
    def printed(*args):
        execute([*map(str, args), "--json"])
        return json.loads(capsys.readouterr().out)

    run = *own(), *QUIET, "scenario.duration_s=0", "workload.output_len=2", f"output_dir={tmp_path}/night"
    first, again = printed(*run), printed(*run, "percentiles=[75]")
    assert first["answer"].startswith("Output throughput is highest at batch_size=8") and first["ok"]
    assert [row["batch_size"] for row in first["rows"]] == [1, 8] and "ttft_p95" in first["rows"][0]
    assert again["rows"][1]["output_throughput"] == first["rows"][1]["output_throughput"] > 0
    assert "ttft_p75" in again["rows"][0] and "ttft_p95" not in again["rows"][0]
    assert printed("report", tmp_path / "night")["rows"] == first["rows"]
    assert printed("history", tmp_path)["changes"] == []
    planted(tmp_path / "both", tmp_path / "night", {5: [1, 1.01, 0.99], 6: [2, 2.02, 1.98]})
    compared = printed("compare", tmp_path / "both", "--by", "backend.step_ms")
    assert compared["verdict"] == "regression" and len(compared["rows"]) == 4 and compared["comparison"]


def test_with_every_launch_failed_no_figure_is_named_the_best(tmp_path, template):
    for run in planted(tmp_path, template, {5: [1, 1.01], 6: [2, 2.02]}).glob("runs/*"):
        edit_info(run, lambda info: info.update(status="failed", error="out of memory"))
    results = llm_bench.read(tmp_path)
    assert "Every launch failed, so there is no answer." in said(results) and "throughput is" not in said(results)
    assert set(results.wide["status"]) == {"failed"}


@pytest.mark.parametrize(
    "values, names",
    [
        (["http://a:1/v1", "https://u:p@b:2"], ["a:1", "b:2"]),
        (["http://a:1/x", "http://a:1/y"], ["base_url=http://a:1/x", "base_url=http://a:1/y"]),
        (["http://a:1", ["http://a:1", "http://a:2"]], ["a:1", "a:1+2"]),
        ([["http://a:1"], ["http://a:1", "http://a:2", "http://b:1"]], ["1 server", "3 servers"]),
    ],
)
def test_servers_are_named_by_what_tells_them_apart(tmp_path, template, values, names):
    planted(tmp_path, template, {0: [1], 1: [1]}, scale_key="backend.base_url")
    for place, value in enumerate(values):

        def served(info, value=value):
            info["config"]["backend"]["base_url"], info["label"] = value, f"openai base_url={value}"

        edit_info(tmp_path / f"runs/{place}-r0", served)
    assert llm_bench.read(tmp_path).wide["label"].tolist() == names


def test_a_case_that_lacks_the_swept_key_has_a_name(tmp_path, template):
    planted(tmp_path, template, {0: [1], 1: [1]}, scale_key="backend.fused")
    edit_info(tmp_path / "runs/1-r0", lambda info: info.update(label="steady fused=1"))
    edit_info(
        tmp_path / "runs/0-r0", lambda info: (info.update(label="steady"), info["config"]["backend"].pop("fused"))
    )
    assert llm_bench.read(tmp_path).wide["label"].tolist() == ["steady without fused", "fused=1"]


def test_the_interval_of_a_share_is_in_brackets_and_an_exact_figure_has_none(tmp_path):
    keys = *STEADY, "scenario.arrival=poisson", "scenario.rate=8", "scenario.slo.ttft=0.1"
    text = said(swept(tmp_path, [()], *keys, repeats=3))
    assert "% [" in text and "% ±" not in text and "±0.1%" not in text
