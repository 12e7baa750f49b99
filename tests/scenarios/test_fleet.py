"""Replicas, speeds and costs for bursty traffic, against whole fleets of queues that are worked out here."""

import heapq

import numpy as np
import pytest

import llm_bench
from llm_bench.load.hard_stretches import hardest_first
from llm_bench.scenarios.fleet import fewest
from tests.helpers import error_of, figure, file_of, found, in_process, printed, raw, rows, spec_of
from tests.virtual import Queue

TTFT_S, TPOT_S, SLOTS, LIMIT_S = 0.05, 0.02, 2, 0.6
SLO = f"scenario.slo.ttft={LIMIT_S}"


def engine():
    return Queue(TTFT_S, TPOT_S, SLOTS)


def bursty(seed):
    """Half an hour of one request in 3 s, with three bursts of 20 s."""
    random = np.random.default_rng(seed)
    bursts = [start + random.uniform(0, 20, random.integers(100, 400)) for start in random.uniform(0, 1700, 3)]
    times = np.sort(np.concatenate([random.uniform(0, 1800, 600), *bursts]))
    return (times - times[0]).round(3), random.integers(5, 25, len(times))


def trace(folder, times, lengths, prompts=None):
    prompts = [30] * len(times) if prompts is None else prompts
    own = zip(times, prompts, lengths, strict=True)
    records = ({"start_s": time, "input_len": int(prompt), "output_len": int(length)} for time, prompt, length in own)
    return file_of(folder, *records)


def attainment(times, lengths, replicas):
    met = 0
    for first in range(replicas):
        free = [0.0] * SLOTS
        for due, length in zip(times[first::replicas], lengths[first::replicas], strict=True):
            began = max(due, heapq.heappop(free))
            heapq.heappush(free, began + TTFT_S + (length - 1) * TPOT_S)
            met += began + TTFT_S - due <= LIMIT_S
    return met / len(times)


def needed(times, lengths):
    return next(count for count in range(1, 99) if attainment(times, lengths, count) >= 0.99)


def said(results):
    return " ".join(printed(results).split())


@pytest.mark.parametrize("seed", range(4))
def test_the_hardest_stretches_give_the_fleets_size_or_one_more(tmp_path, seed):
    times, lengths = bursty(seed)
    results = in_process(tmp_path, "scenario=fleet", SLO, *trace(tmp_path, times, lengths), backend=engine())
    assert len(times) / 1800 < SLOTS / (TTFT_S + 14 * TPOT_S) / 3, "by its mean rate, one would do three times over"
    assert 1 < needed(times, lengths) <= figure(results, "replicas_needed") <= needed(times, lengths) + 1
    trials = raw(results, "trials.csv")
    assert (trials["end_s"] - trials["start_s"]).sum() < 1800


def test_long_prompts_that_cost_nothing_do_not_hide_the_bursts(tmp_path):
    random = np.random.default_rng(0)
    bursts = [start + random.uniform(0, 3, 40) for start in random.uniform(0, 3500, 12)]
    times = np.sort(np.concatenate([[0], random.uniform(0, 3600, 1200), *bursts])).round(3)
    lengths, prompts = random.integers(5, 25, len(times)), np.where(random.random(len(times)) < 0.02, 4000, 30)
    results = in_process(tmp_path, "scenario=fleet", SLO, *trace(tmp_path, times, lengths, prompts), backend=engine())
    assert figure(results, "replicas_needed") == needed(times, lengths)


def test_a_few_misses_that_no_replica_can_mend_leave_the_answer(tmp_path):
    """Every 160th reply is too long for the limit on the whole latency."""
    times, lengths = bursty(1)
    lengths[::160] = 120
    keys = "scenario=fleet", SLO, "scenario.slo.e2e_latency=2", *trace(tmp_path, times, lengths)
    count = figure(in_process(tmp_path, *keys, backend=engine()), "replicas_needed")
    assert 0 <= count - needed(times, lengths) <= 1


def test_no_speed_parts_requests_that_are_due_together(tmp_path):
    keys = "scenario=capacity", SLO, *trace(tmp_path, np.repeat(np.arange(50) * 5.0, 8), [10] * 400)
    results = in_process(tmp_path, *keys, backend=engine())
    assert "no speed met the SLOs" in said(results)
    assert figure(results, "probes") < 4


def test_a_slight_overload_that_lasts_is_replayed_whole(tmp_path):
    """At 2% over one replica's pace, no stretch of ten seconds would miss."""
    times = (np.arange(1500) * (TTFT_S + 9 * TPOT_S) / SLOTS / 1.02).round(4)
    results = in_process(tmp_path, "scenario=fleet", SLO, *trace(tmp_path, times, [10] * 1500), backend=engine())
    assert figure(results, "replicas_needed") == 2


def test_the_answer_has_the_routing_the_stretches_what_breaks_and_the_costs(tmp_path):
    times, lengths = bursty(0)
    keys = "scenario=fleet", SLO, "workload.speed=2", "meters.price_per_hour=3"
    results = in_process(tmp_path, *keys, *trace(tmp_path, times, lengths), backend=engine())
    count, text = int(figure(results, "replicas_needed")), said(results)
    assert count - needed(times / 2, lengths) in (0, 1)
    assert text.startswith(
        f"The trace at 2 times its speed needs {count} replicas to meet the SLO (ttft 600 ms, for 99%"
    )
    for words in f"With {count - 1}, ttft p99 was over its limit", "round robin", "in its hardest stretches: ":
        assert words in text
    spent = count * 3 * times[-1] / 2 / 3600
    assert figure(results, "cost_per_month") == count * 3 * 730
    assert figure(results, "cost_per_thousand_requests") == pytest.approx(1e3 * spent / len(times))
    assert figure(results, "cost_per_million_tokens") == pytest.approx(1e6 * spent / lengths.sum())
    assert figure(results, "cost_per_million_total_tokens") == pytest.approx(1e6 * spent / (lengths + 30).sum())


def test_conversations_stay_whole(tmp_path):
    turns = [
        {"session_id": number, **when, "input_length": 8, "output_length": 20}
        for number in range(120)
        for when in ({"timestamp": 100 * number}, {"delay": 1000})
    ]
    keys = "scenario=fleet", SLO, "workload.time_unit=ms"
    results = in_process(tmp_path, *keys, *file_of(tmp_path, *turns), backend=engine())
    assert figure(results, "replicas_needed") in (5, 6)  # 20 requests/s of 0.43 s take 8.6 slots
    requests, trials = raw(results, "requests.csv"), raw(results, "trials.csv")
    whole = requests[requests["trial"].isin(trials["trial"][(trials["kind"] == "measure") & (trials["stopped"] == 0)])]
    assert set(whole.groupby(["trial", "conversation"]).size()) == {2}


def test_no_fleet_helps_a_request_that_is_too_slow_alone(tmp_path):
    keys = "scenario=fleet", "scenario.slo.ttft=0.01", *trace(tmp_path, *bursty(0))
    results = in_process(tmp_path, *keys, backend=engine())
    assert rows(results.summary, "replicas_needed")["value"].isna().all()
    assert len(found(results, "no_fleet")) == 1
    assert "No number of replicas meets the SLOs" in said(results)


def test_a_rate_is_shared_out_in_turn(tmp_path):
    """A replica serves 2 / 0.23 = 8.7 requests/s."""
    keys = "scenario=fleet", SLO, "scenario.rate=40", "workload.output_len=10", "workload.input_len=4"
    results = in_process(tmp_path, *keys, "meters.price_per_hour=1.8", backend=engine())
    times = np.random.default_rng(0).exponential(1 / 40, 40_000).cumsum()
    assert figure(results, "replicas_needed") == needed(times, np.full(40_000, 10)) == 5
    assert figure(results, "cost_per_million_tokens", probe=None) == pytest.approx(5 * 1.8 / 3600 / 400 * 1e6)


def test_chunks_do_not_pass_for_tokens_in_a_fleets_cost(tmp_path):
    class Uncounting(Queue):
        def end(self, reply, status="ok"):
            reply.counted_by = "chunks"
            super().end(reply, status)

    keys = "scenario=fleet", SLO, "meters.price_per_hour=3.6", *trace(tmp_path, np.arange(51.0), [10] * 51)
    results = in_process(tmp_path, *keys, backend=Uncounting(TTFT_S, TPOT_S, SLOTS))
    assert figure(results, "cost_per_thousand_requests") == pytest.approx(1e3 * 0.05 / 51)
    for metric in "cost_per_million_tokens", "cost_per_million_total_tokens", "output_throughput":
        assert np.isnan(figure(results, metric))


def test_a_fleet_needs_a_trace_or_a_rate(tmp_path):
    assert "needs scenario.rate" in error_of(in_process(tmp_path, "scenario=fleet", SLO, backend=engine()))


@pytest.mark.parametrize("likely", [1, 6, 7, 8, 500])
def test_the_search_ends_where_one_fewer_missed(likely):
    tried = []
    assert fewest(lambda count: tried.append(count) or count >= 7, likely)[0] == 7
    assert {6, 7} <= set(tried)


def test_capacity_keeps_a_traces_bursts(tmp_path):
    times, lengths = bursty(1)
    keys = "scenario=capacity", SLO, "meters.price_per_hour=2", *trace(tmp_path, times, lengths)
    results = in_process(tmp_path, *keys, backend=engine())
    truth = max(speed for speed in np.geomspace(0.05, 2, 200) if attainment(times / speed, lengths, 1) >= 0.99)
    assert truth < 1
    assert truth / 1.1 < (speed := figure(results, "max_speed")) <= truth * 1.02
    assert rows(results.summary, "max_rate").empty
    assert said(results).startswith("The highest speed of the trace within the SLO")
    assert figure(results, "cost_per_million_tokens") == pytest.approx(2e6 * times[-1] / speed / 3600 / lengths.sum())


@pytest.mark.parametrize(
    ("keys", "arrival"), [([], "trace"), (["scenario.rate=2"], "poisson"), (["scenario.arrival=poisson"], "poisson")]
)
def test_a_rate_or_an_arrival_process_searches_rates(tmp_path, keys, arrival):
    spec = spec_of("scenario=capacity", SLO, *trace(tmp_path, [0, 1], [2, 2]), *keys)
    assert spec.config["scenario"]["arrival"] == arrival


def test_a_stretch_holds_all_that_built_its_queue_up():
    due_s = np.array([0, 1, 2, 50, 50.1, 50.2, 50.3, 51.5, 53.5, 90])
    first, *others = hardest_first(due_s, np.full((10, 1), 0.5), replicas=1, least_s=1, lead_s=2.1)
    assert (first.judged.tolist(), first.sent.tolist()) == ([3, 4, 5, 6, 7], [3, 4, 5, 6, 7, 8])
    assert sorted(row for stretch in (first, *others) for row in stretch.judged) == list(range(10))


def test_the_cost_that_leads_is_at_the_highest_load_within_the_slo(tmp_path):
    keys = "scenario=serve", "scenario.concurrency=[1,2,16]", SLO, "workload.output_len=10", "workload.input_len=90"
    results = in_process(tmp_path, *keys, "meters.price_per_hour=3.6", backend=engine())
    per_request = 0.001 * 0.23 / 2
    assert figure(results, "cost_per_thousand_requests", concurrency=2) == pytest.approx(1e3 * per_request, rel=0.002)
    text = said(results)
    assert text.startswith("At least 99% of requests met the SLO (ttft 600 ms) up to concurrency=2; at concurrency=16")
    assert "ttft p99 is 1.66 s" in text
    assert "At concurrency=2, it costs 11.5 per million output tokens, 1.15 per million tokens in and out" in text
    llm_bench.report(tmp_path)
    assert "tokens/s for each user" in (tmp_path / "report.html").read_text()


def test_a_job_costs_its_time(tmp_path):
    keys = "scenario=job", "scenario.num_requests=20", "workload.output_len=10", "meters.price_per_hour=36"
    results = in_process(tmp_path, *keys, backend=engine())
    assert figure(results, "job_cost", phase="work") == pytest.approx(0.01 * 10 * 0.23, rel=0.001)


def test_a_sweep_of_speeds_is_one_curve(tmp_path):
    file = trace(tmp_path, np.arange(150) * 0.3, [10] * 150)
    for speed in (1, 2, 4):
        keys = "scenario=serve", SLO, f"workload.speed={speed}", *file
        results = in_process(tmp_path, *keys, backend=engine(), swept=["workload.speed"])
    assert "met the SLO (ttft 600 ms) up to speed=2; at speed=4" in said(results)
    llm_bench.report(tmp_path)
    assert "tokens/s for each user" in (tmp_path / "report.html").read_text()
