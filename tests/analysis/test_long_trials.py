"""Figures over time, drift, and trials too large to hold."""

import numpy as np
import pandas as pd
import pytest

import llm_bench
from llm_bench.store import parsing, stored
from tests.analysis.test_metrics import request
from tests.analysis.test_metrics import stored as store
from tests.helpers import edit_info, figure, found, planted, rows

DUE = np.arange(600) / 10  # 10 requests/s for a minute


def open_loop(folder, wait_s, **options):
    done = [
        request(id, [due + wait, due + wait + 0.01], due=due)
        for id, (due, wait) in enumerate(zip(DUE, wait_s, strict=True))
    ]
    return store(folder, done, load="open", **options)


def test_each_stretch_has_the_figures_of_its_own_requests(tmp_path):
    results = open_loop(
        tmp_path, np.where(DUE < 30, 0.02, 0.05), overrides=["scenario=serve", "scenario.slo.ttft=0.03"]
    )
    table = results.over_time.set_index(["metric", "stat", "start_s"])["value"].sort_index()
    assert table["ttft", "p50"].tolist() == pytest.approx([0.02] * 30 + [0.05] * 30)
    assert table["slo_attainment", "value"].tolist() == [1] * 30 + [0] * 30
    assert table["output_throughput", "value"].tolist()[:59] == pytest.approx([20] * 59)
    assert "ttft p50 went from 20.0 to 50.0 ms" in found(results, "drift")["detail"].item()
    assert found(results, "not_steady").empty
    llm_bench.report(tmp_path)
    assert len(pd.read_csv(tmp_path / "over_time.csv")) == len(table)
    assert "Figures over time" in (tmp_path / "report.html").read_text()


def test_a_queue_that_grows_never_became_steady(tmp_path):
    assert "waiting grew" in found(open_loop(tmp_path, 0.02 + 0.1 * DUE), "not_steady")["detail"].item()


@pytest.mark.parametrize("seed", range(5))
def test_noise_is_no_drift(tmp_path, seed):
    results = open_loop(tmp_path, np.random.default_rng(seed).lognormal(-2, 0.6, len(DUE)))
    assert not {"drift", "not_steady"} & set(results.checks["check"])


def test_packed_columns_and_blocks_of_chunks_give_the_same_figures(tmp_path, monkeypatch):
    rng, trials = np.random.default_rng(0), [[], []]
    for id in rng.permutation(1200).tolist():
        due, size = id / 30, int(rng.integers(1, 9))
        times = (due + (0.001 + rng.exponential(0.02, size)).cumsum()).round(6).tolist()
        fields = {"status": "error", "error": "a, b"} if id % 50 == 0 else {}
        trials[id % 2].append(request(id, times, rng.integers(1, 3, size).tolist(), due, replica=id % 3, **fields))
    whole = store(tmp_path, *trials, load="open", overrides=["scenario=serve", "scenario.slo.tpot=0.02"])
    gaps_s = np.concatenate([np.diff(each.reply.times) for done in trials for each in done if not each.reply.error])
    assert figure(whole, "itl", "p99") == pytest.approx(np.quantile(gaps_s, 0.99))
    monkeypatch.setattr(parsing, "ROWS_IN_A_PART", 250)
    monkeypatch.setattr(parsing, "HELD_WHOLE", 0)
    monkeypatch.setattr(parsing, "_ROWS_AT_ONCE", 333)
    monkeypatch.setattr(stored, "BLOCK_CHUNKS", 700)
    monkeypatch.setattr("llm_bench.analysis.metrics.figure._MOST_SAMPLES_APART", 200)
    in_blocks = llm_bench.read(tmp_path)
    for name in ("summary", "metrics", "checks", "over_time"):
        pd.testing.assert_frame_equal(getattr(in_blocks, name), getattr(whole, name), rtol=1e-9)
    path = tmp_path / "runs/one/chunks.csv.gz"
    path.write_bytes(path.read_bytes()[:-3000])
    damaged = llm_bench.read(tmp_path)
    assert damaged.runs["status"].item() == "damaged" and damaged.metrics.empty


def test_a_partial_batch_has_no_phases_and_stays_out_of_a_mean_of_whole_launches(tmp_path, template):
    run = planted(tmp_path, template, {1: [1, 1, 5]}) / "runs/1-r2"
    trials = pd.read_csv(run / "trials.csv")
    trials.assign(partial=(trials["kind"] == "measure").astype(int)).to_csv(run / "trials.csv", index=False)
    edit_info(run, lambda info: info.update(status="interrupted", error="the command was interrupted"))
    results = llm_bench.read(tmp_path)
    own = set(results.metrics.query("run_id == '1-r2' and kind == 'measure'")["metric"])
    assert "ttft" in own and not own & {"prefill_latency", "decode_latency", "output_throughput"}
    assert rows(results.summary, "ttft", "p50")["runs"].item() == 2
