"""Loops that stand for lasting load, whole and in rounds, on queues whose figures are known."""

import contextlib

import numpy as np
import pytest

import llm_bench
from llm_bench.analysis.results.results import read_folder_or_baseline
from llm_bench.load.lead import Lead, Led, Part
from llm_bench.load.tally import Tally
from llm_bench.records import Done, Load, Reply, Window
from tests.helpers import edit_info, figure, found, in_process, measured_requests, raw, rows
from tests.virtual import Batching, Queue, taking_turns

VARIED = "workload.output_spread=0.6"


def serve(folder, engine, *keys, turns=False):
    with taking_turns() if turns else contextlib.nullcontext():
        return in_process(folder, "scenario=serve", "workload.input_len=4", *keys, backend=engine)


@pytest.mark.parametrize("turns", [False, True], ids=["whole", "in rounds"])
@pytest.mark.parametrize("ttft_s, tpot_s, slots, median_s", [(0.1, 0.005, 31, 0.1), (0.02, 0.003, 20, 0.133)])
def test_a_server_that_is_short_of_slots_serves_its_share(tmp_path, turns, ttft_s, tpot_s, slots, median_s):
    """With 20 slots for 32 clients, 60% of the requests wait for the 113 ms of another."""
    results = serve(tmp_path, Queue(ttft_s, tpot_s, slots), "scenario.concurrency=32", turns=turns)
    assert figure(results, "output_throughput") == pytest.approx(32 * slots / (ttft_s + 31 * tpot_s), rel=0.005)
    assert figure(results, "ttft", "p50") == pytest.approx(median_s)


@pytest.mark.parametrize("turns", [False, True], ids=["whole", "in rounds"])
def test_a_slow_tail_shows_in_the_tail_and_not_in_the_throughput(tmp_path, turns):
    results = serve(tmp_path, Queue(0.1, 0.005, tail_s=0.3), "scenario.rate=40", turns=turns)
    assert figure(results, "output_throughput") == pytest.approx(40 * 32) and figure(results, "requests_ok") == 1000
    assert [figure(results, "ttft", stat) for stat in ("p50", "p99")] == pytest.approx([0.1, 0.4])
    assert (len(raw(results, "trials.csv").query("kind == 'measure'")) > 5) == turns


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine, keys",
    [
        (lambda: Queue(0.02, 0.003, 20), ["scenario.concurrency=32", VARIED]),
        (lambda: Queue(0.02, 0.003, 6, tail_s=0.3), ["scenario.concurrency=8"]),
        (lambda: Batching(0.002, 0.001), ["scenario.concurrency=8", "workload.output_len=8", VARIED]),
        (lambda: Queue(0.02, 0.003, 8), ["scenario.rate=40", VARIED]),
        (lambda: Queue(0.02, 0.003, 2), ["scenario.rate=10"]),
        (lambda: Batching(0.01, 0.004), ["scenario.rate=12", "workload.output_len=8"]),
        (lambda: Queue(0.02, 0.003, 8), ["scenario.rate=62"]),
    ],
    ids=["varied", "a slow tail", "batching", "open and varied", "open", "open and batching", "near saturation"],
)
@pytest.mark.extended
def test_taking_turns_gives_the_figures_of_a_long_uncut_run(tmp_path, engine, keys):
    turns = serve(tmp_path / "turns", engine(), *keys, "scenario.num_requests=4000", turns=True)
    uncut = serve(tmp_path / "uncut", engine(), *keys, "scenario.num_requests=4000")
    for metric in ("output_throughput", "request_throughput"):
        assert figure(turns, metric) == pytest.approx(figure(uncut, metric), rel=0.02)
    for metric, stat in (("ttft", "p50"), ("ttft", "mean"), ("e2e_latency", "p50"), ("e2e_latency", "p90")):
        assert figure(turns, metric, stat) == pytest.approx(figure(uncut, metric, stat), rel=0.1), (metric, stat)


def test_an_overloaded_engine_shows_what_it_served_and_is_not_measured_for_long(tmp_path):
    results = serve(tmp_path, Queue(0.1, 0.0, 5), "scenario.rate=200", "workload.output_len=1")
    assert figure(results, "request_throughput") == pytest.approx(50, rel=0.02)
    assert figure(results, "offered_rate") == pytest.approx(200) and figure(results, "requests_ok") == 1000
    assert len(found(results, "not_steady")) == 1


@pytest.mark.parametrize(
    "keys, turns",
    [
        (["scenario.rate=11", "scenario.num_requests=100"], True),
        (["scenario.rate=40", "scenario.num_requests=200", "workload.turns=4"], False),
    ],
    ids=["slightly", "by conversations"],
)
def test_an_overloaded_engine_is_not_credited_with_what_was_offered(tmp_path, keys, turns):
    results = serve(tmp_path, Queue(0.2, 0.05, 4), "workload.output_len=5", *keys, turns=turns)
    assert figure(results, "request_throughput") == pytest.approx(10, rel=0.02)
    assert turns or len(found(results, "not_steady")) == 1


def test_steps_that_slow_down_count_where_their_tokens_arrived(tmp_path):
    """A step of n requests takes 20 + 10 n ms, so a long queue gets nearly 100 tokens a second."""
    keys = "scenario.rate=24", "scenario.time_limit_s=10", "workload.output_len=8"
    assert 90 < figure(serve(tmp_path, Batching(0.02, 0.01), *keys), "output_throughput") < 100


def test_a_tail_that_is_not_known_in_time_is_not_given(tmp_path):
    results = serve(tmp_path, Queue(0.1, 0.0, 1), "scenario.rate=8", "workload.output_len=1")
    p99 = rows(results.summary, "ttft", "p99").iloc[0]
    assert figure(results, "measured_time") == pytest.approx(120) and np.isnan(p99["value"]) and "bursts" in p99["note"]


def test_conversations_have_the_rate_and_the_mix_of_turns_that_were_asked_for(tmp_path):
    keys = "scenario.rate=20", "scenario.duration_s=20", "workload.turns=4", "workload.think_s=15"
    results = serve(tmp_path, Queue(), *keys, "scenario.arrival=constant", "workload.output_len=2")
    (trial,) = raw(results, "trials.csv").query("kind == 'measure'").itertuples()
    in_span = raw(results, "requests.csv").query(f"{trial.start_s} <= due_s < {trial.end_s}")
    assert in_span["prompt_tokens"].value_counts().tolist() == pytest.approx([100] * 4, abs=1)
    assert len(measured_requests(results)) == len(results.requests) == 400 and figure(
        results, "offered_rate"
    ) == pytest.approx(20)


def test_the_lead_is_in_no_count_and_no_output(tmp_path):
    results = serve(tmp_path, Queue(), "workload.save_outputs=true", "workload.output_len=2")
    (outputs,) = tmp_path.glob("runs/*/outputs.jsonl")
    assert len(outputs.read_text().splitlines()) == figure(results, "requests_ok") == 104
    assert raw(results, "requests.csv")["lead"].sum() >= 16


@pytest.mark.slow
@pytest.mark.parametrize("requests, verdict", [(16, "inconclusive"), (1000, "pass")])
def test_lasting_load_is_compared_with_a_run_from_idle_only_if_that_was_long(tmp_path, requests, verdict):
    for side, turns in (("idle", False), ("turns", True)):
        for repeat in range(2):
            keys = f"scenario.num_requests={requests}", "workload.output_len=2", f"repeat={repeat}"
            serve(tmp_path / side, Queue(), *keys, turns=turns)
    assert llm_bench.compare(tmp_path / "idle", tmp_path / "turns").verdict == verdict


@pytest.mark.slow
def test_a_tail_too_short_for_a_p99_is_gated_by_its_slowest_request(tmp_path):
    for side, tail_s in (("base", 0.0), ("slow", 0.3)):
        for repeat in range(3):
            keys = "scenario.num_requests=30", "scenario.concurrency=1", "workload.output_len=2", f"repeat={repeat}"
            serve(tmp_path / side, Queue(0.04 + repeat / 1e4, 1.0, tail_s=tail_s), *keys)
    table = llm_bench.compare(tmp_path / "base", tmp_path / "slow").table
    assert table.query("metric == 'ttft'")[["stat", "verdict"]].to_numpy().tolist() == [
        ["p50", "pass"],
        ["max", "regression"],
    ]


@pytest.mark.slow
def test_the_short_probes_of_an_earlier_release_are_not_compared(tmp_path):
    keys = "scenario=capacity", "scenario.arrival=constant", "scenario.slo.ttft=0.1", "workload.output_len=1"
    for side in "ab":
        in_process(tmp_path / side, *keys, backend=Queue(slots=1))
    edit_info(next(tmp_path.glob("a/runs/*")), lambda info: info.update(schema_version=2))
    assert "probes were shorter" in llm_bench.compare(tmp_path / "a", tmp_path / "b").table["reason"].item()


def test_the_progress_line_counts_no_token_of_the_lead_in():
    """A request of 5 tokens ends each second, and the measured ones fall due from second 10 to second 20."""
    window, tally = Window(load=Load.OPEN, start=0.0), Tally()
    led = Led(Lead(iter(()), first=1), None, None, window)
    for second in range(20):
        if second == 10:
            led.part = Part.MEASURED
            assert led.admits(10.0)
        tally.add(Done(Reply(0, done=second + 0.5, usage_tokens=5), second, is_lead=second < 10), window)
    window.span_end = 20.0
    tally.close(window)
    assert tally.overall().tokens_per_s == 5


def test_the_baseline_of_a_lasting_load_stands_for_its_folder(tmp_path):
    results = serve(tmp_path, Queue(), "scenario.concurrency=4")
    llm_bench.report(tmp_path)
    stored = read_folder_or_baseline(tmp_path / "baseline.json")
    assert figure(stored, "ttft", "p50") == pytest.approx(figure(results, "ttft", "p50"))
