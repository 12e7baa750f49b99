"""Each definition, on stamps whose figures are worked out by hand."""

from array import array

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm_bench
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import distribution
from llm_bench.analysis.metrics.streams import time_per_output_token
from llm_bench.launch.messages import Ended
from llm_bench.launch.recorder import Recorder
from llm_bench.records import Done, LoadAdapter, Reply, Window
from llm_bench.store.reader import read_run
from llm_bench.store.run_record import RunStatus, read_record
from tests.helpers import figure, found, in_process, planted, rows, spec_of
from tests.stand_ins import Remembering


def request(id, times, counts=None, due=0.0, is_canary=False, samples=1, **fields):
    reply = Reply(id, due, max(times, default=due), prompt_tokens=100, **fields)
    reply.times, reply.counts = array("d", times), array("I", counts or [1] * len(times))
    return Done(reply, due, is_canary=is_canary, samples=samples)


def stored(folder, *trials, load="batch", overrides=()):
    recorder = Recorder(spec_of(*overrides), folder / "runs" / "one")
    recorder.files.origin = 0
    recorder.create()
    for done in trials:
        recorder.files.add_trial("measure", {}, Window(0.0, max(each.reply.done for each in done), load, done=done))
    recorder.ended(Ended(RunStatus.OK, trials=len(trials)))
    return llm_bench.read(folder)


def test_a_batch(tmp_path):
    results = stored(tmp_path, [request(0, [1, 2, 3, 4]), request(1, [2, 6], [1, 4])])
    expected = {
        ("prefill_latency", None): 2,
        ("decode_latency", None): 4,
        ("prefill_throughput", None): 200 / 2,
        ("decode_throughput", None): (2 + 4) / 4,
        ("output_throughput", None): 9 / 6,
        ("request_throughput", None): 2 / 6,
        ("ttft", "mean"): 1.5,
        ("tpot", "mean"): 1,
        ("itl", "mean"): 7 / 4,
        ("itl", "max"): 4,
        ("e2e_latency", "p50"): 5,
        ("tokens_per_chunk", None): 9 / 6,
    }
    assert {key: figure(results, *key) for key in expected} == pytest.approx(expected)
    assert len(found(results, "batch_split")) == 1


def test_trials_pool_tokens_over_time_and_not_their_rates(tmp_path):
    results = stored(tmp_path, [request(0, [0.5, 1])], [request(1, [1.5, 3])])
    assert rows(results.metrics, "output_throughput")["value"].tolist() == pytest.approx([2, 2 / 3])
    assert (
        figure(results, "output_throughput"),
        figure(results, "prefill_latency"),
        figure(results, "requests_ok"),
    ) == (1, 1, 2)


def test_what_is_unknown_is_empty_and_has_a_reason(tmp_path):
    summary = stored(tmp_path, [request(0, [1])]).summary
    for metric in ("tpot", "itl", "decode_latency", "decode_throughput", "cache_hit_rate"):
        assert rows(summary, metric)["value"].isna().all() and rows(summary, metric)["note"].notna().all()
    assert summary["ci_low"].isna().all()


def test_a_batch_that_starts_in_one_step_is_not_split(tmp_path):
    assert found(stored(tmp_path, [request(0, [1, 2]), request(1, [1.01, 2.01])]), "batch_split").empty


def test_a_batch_with_a_failure_has_no_phases(tmp_path):
    results = stored(tmp_path, [request(0, [1, 2]), request(1, [0.1], status="error", error="boom")])
    assert np.isnan(figure(results, "prefill_latency"))
    assert (figure(results, "ttft", "mean"), figure(results, "output_tokens")) == (1, 2)


def test_samples_of_one_prompt_do_not_shrink_tpot(tmp_path):
    results = stored(tmp_path, [request(0, [1, 1, 3, 3, 5, 5], samples=2, choices=array("I", [0, 1] * 3))])
    assert (figure(results, "tpot", "mean"), figure(results, "itl", "mean"), figure(results, "output_tokens")) == (
        2,
        2,
        6,
    )


@pytest.mark.parametrize("cell", ["", "0.01", "7"])
def test_tpot_comes_from_the_chunks_whatever_its_stored_column_says(tmp_path, cell):
    stored(tmp_path, [request(0, [1, 1.5, 4], [2, 1, 3])])
    path = tmp_path / "runs/one/requests.csv"
    pd.read_csv(path).assign(tpot_s=cell).to_csv(path, index=False)
    assert figure(llm_bench.read(tmp_path), "tpot", "mean") == 3 / 4


def test_a_first_chunk_of_unknown_size_counts_as_one_token(tmp_path):
    results = stored(tmp_path, [request(0, [1, 2, 4], usage_tokens=7, counted_by="usage")])
    assert figure(results, "tpot", "mean") == 3 / 6


@given(st.lists(st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4)), max_size=6), min_size=1, max_size=4))
@settings(max_examples=25)
def test_the_analysis_and_a_running_scenario_agree_on_tpot(tmp_path_factory, replies):
    done = [
        request(
            id,
            [1.0 + place**2 for place in range(len(chunks))],
            [tokens for _, tokens in chunks],
            samples=3,
            choices=array("I", [choice for choice, _ in chunks]),
        )
        for id, chunks in enumerate(replies)
    ]
    folder = stored(tmp_path_factory.mktemp("tpot"), done, load="open").output_dir / "runs/one"
    (trial,) = read_run(folder, read_record(folder)).trials
    trial.requests.tpot_s[:] = np.nan
    expected = [np.nan if each.tpot is None else each.tpot for each in done]
    assert time_per_output_token(next(trial.blocks())) == pytest.approx(expected, nan_ok=True)


def test_goodput_needs_every_slo(tmp_path):
    done = [
        request(0, [1, 2]),
        request(1, [3, 4]),
        request(2, [1, 5]),
        request(3, [1]),
        request(4, [], status="timeout"),
    ]
    results = stored(
        tmp_path, done, load="open", overrides=["scenario=serve", "scenario.slo.ttft=2", "scenario.slo.tpot=2"]
    )
    assert (figure(results, "slo_attainment"), figure(results, "goodput")) == (2 / 5, 2 / 5)


def test_a_stall_is_the_longest_gap_beyond_the_usual(tmp_path):
    command = Done(Reply(2, 3.5, 6.0), 3.5, command=LoadAdapter("a", "path"))
    results = stored(
        tmp_path, [request(0, [1, 2, 3, 7, 8, 9]), command, request(1, [8], due=6, is_canary=True)], load="background"
    )
    assert [figure(results, name, "p50") for name in ("load_adapter_latency", "swap_ttft", "stall", "ttft")] == [
        2.5,
        4.5,
        3,
        1,
    ]


@given(st.lists(st.floats(0, 1e3), min_size=1, max_size=50))
def test_quantiles_are_numpys(values):
    stats = distribution(catalog.TTFT, np.array([*values, np.nan])).stats()
    assert [stats[name] for name in ("p50", "p90", "p99", "max")] == pytest.approx(
        np.percentile(values, [50, 90, 99, 100])
    )


def test_the_interval_comes_from_launches(tmp_path, template):
    one = figure(llm_bench.read(template), "decode_latency")
    (row,) = rows(
        llm_bench.read(planted(tmp_path, template, {1: [0.9, 1.0, 1.1]})).summary, "decode_latency"
    ).itertuples()
    reach = 4.303 * 0.1 / 3**0.5  # Student's t for two degrees of freedom, from the table
    assert (row.runs, row.value, row.ci_low, row.ci_high) == pytest.approx(
        (3, one, one * (1 - reach), one * (1 + reach)), rel=1e-3
    )


def test_an_unplanned_cache_hit_is_an_error(tmp_path):
    assert set(found(in_process(tmp_path, backend=Remembering(0)), "unplanned_cache_hits")["severity"]) == {"error"}
