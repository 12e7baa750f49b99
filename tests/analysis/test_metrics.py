"""Each definition, on stamps whose figures are worked out by hand."""

from array import array

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import llm_bench
from llm_bench.analysis.figures import spread
from llm_bench.experiment.sweep import compose
from llm_bench.launch.parent import Launch
from llm_bench.records import Done, LoadAdapter, Reply, Window
from tests.helpers import QUIET, figure, found, in_process, measured_requests, planted, raw, rows
from tests.stand_ins import Recording, Remembering


def request(id, times, counts=None, due=0.0, probe=False, samples=1, **fields):
    reply = Reply(id, due, max(times, default=due), prompt_tokens=100, **fields)
    reply.times, reply.counts = array("d", times), array("I", counts or [1] * len(times))
    return Done(reply, due, probe=probe, samples=samples)


def stored(folder, *trials, load="batch", overrides=()):
    (job,) = compose("default", None, [*QUIET, *overrides], False).launches
    launch = Launch(job, folder / "runs" / "one", None)
    launch.folder.mkdir(parents=True)
    launch.files.origin = 0
    launch.files.create()
    for done in trials:
        launch.files.add_trial("measure", {}, Window(0.0, max(each.reply.done for each in done), load, done=done))
    launch._save(status="ok", trials=len(trials))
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
        tmp_path, [request(0, [1, 2, 3, 7, 8, 9]), command, request(1, [8], due=6, probe=True)], load="background"
    )
    assert [figure(results, name, "p50") for name in ("load_adapter_latency", "swap_ttft", "stall", "ttft")] == [
        2.5,
        4.5,
        3,
        1,
    ]


@given(st.lists(st.floats(0, 1e3), min_size=1, max_size=50))
def test_quantiles_are_numpys(values):
    stats = dict(spread("x", "s", np.array([*values, np.nan])).stats())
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


def test_a_batch_run_has_a_cold_pass_a_warm_up_and_enough_iterations_and_time(tmp_path):
    keys = (
        "scenario.batch_size=[1,3]",
        "scenario.iterations=2",
        "scenario.duration_s=0.2",
        "workload.output_len=4",
        "workload.input_len=9",
    )
    backends = [Recording(5), Recording(5)]
    results, _ = (in_process(tmp_path / str(index), *keys, backend=backend) for index, backend in enumerate(backends))
    trials = raw(results, "trials.csv")
    assert trials["kind"].tolist()[:4] == ["load", "cold", "warmup", "measure"]
    for _, point in trials[trials["kind"] == "measure"].groupby("point"):
        seconds = point["end_s"] - point["start_s"]
        assert seconds.sum() > 0.2 - 1e-5 and (len(point) == 2 or seconds[:-1].sum() < 0.2)
    prompts = [[tuple(job.prompt) for job in backend.seen] for backend in backends]
    assert len(set(prompts[0])) == len(prompts[0]) and {len(prompt) for prompt in prompts[0]} == {9}
    assert prompts[0][:4] == prompts[1][:4]


def test_no_warm_up_sends_nothing_extra(tmp_path):
    results = in_process(tmp_path, "scenario.warmup=0", "scenario.iterations=3", backend=(backend := Recording(0)))
    assert len(backend.seen) == len(measured_requests(results)) == 3


def test_an_unplanned_cache_hit_is_an_error(tmp_path):
    assert set(found(in_process(tmp_path, backend=Remembering(0)), "unplanned_cache_hits")["severity"]) == {"error"}
