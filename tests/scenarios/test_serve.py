"""Closed and open loops, and the capacity search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bench.load.arrivals import arrival_times
from llm_bench.scenarios.capacity import search
from tests.helpers import figure, found, in_process, measured_requests, rows

SERVE = "scenario=serve", "scenario.warmup=0"


@pytest.mark.parametrize(
    "arrival, burstiness, variation", [("constant", 1, 0), ("poisson", 1, 1), ("gamma", 0.25, 2), ("gamma", 4, 0.5)]
)
def test_arrivals_have_the_rate_and_the_spread_of_their_law(arrival, burstiness, variation):
    gaps = np.diff(arrival_times(20_000, 50, arrival, burstiness, seed=3))
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.02, variation), rel=0.05, abs=1e-6)


def test_a_closed_loop_holds_each_concurrency_of_a_list(paced, tmp_path):
    server = paced("--ttft-ms", 40)
    results = in_process(
        tmp_path,
        *server.overrides,
        *SERVE,
        "scenario.concurrency=[2,6]",
        "scenario.num_requests=18",
        "workload.output_len=7",
    )
    for cap, log in zip((2, 6), (server.log()[:18], server.log()[18:]), strict=True):
        assert max(((log["arrived"] <= moment) & (moment < log["last"])).sum() for moment in log["arrived"]) == cap
        assert figure(results, "steady_output_throughput", concurrency=cap) == pytest.approx(cap * 7 / 0.1, rel=0.15)
    assert len(found(results, "few_requests")) == 2


def test_waiting_behind_the_clients_cap_counts_and_is_said(paced, tmp_path):
    load = "scenario.rate=100", "scenario.arrival=constant", "scenario.concurrency=1", "scenario.num_requests=5"
    results = in_process(
        tmp_path, *paced("--ttft-ms", 100).overrides, *SERVE, *load, "workload.output_len=1", "scenario.slo.ttft=0.25"
    )
    requests = measured_requests(results)
    assert np.diff(requests["due_s"]) == pytest.approx([0.01] * 4, abs=1e-5)
    assert (requests["first_s"] - requests["due_s"]).tolist() == pytest.approx([0.1, 0.19, 0.28, 0.37, 0.46], abs=0.05)
    assert figure(results, "slo_attainment") == 0.4
    assert "scenario.concurrency=1" in found(results, "client_limited")["detail"].iloc[0]


def test_a_client_that_cannot_keep_up_says_so(paced, tmp_path):
    load = "scenario.rate=1000000", "scenario.num_requests=600", "workload.output_len=1"
    results = in_process(tmp_path, *paced("--ttft-ms", 1).overrides, *SERVE, *load)
    assert "was the limit" in found(results, "client_limited")["detail"].iloc[0]


@pytest.mark.parametrize("load", ["scenario.concurrency=2", "scenario.rate=40"])
def test_a_duration_ends_the_arrivals_and_lets_requests_finish(paced, tmp_path, load):
    requests = measured_requests(
        in_process(tmp_path, *paced().overrides, *SERVE, load, "scenario.duration_s=0.5", "workload.output_len=4")
    )
    assert 0.35 < np.ptp(requests["due_s"]) <= 0.5
    assert set(requests["status"]) == {"ok"}


@given(st.floats(0.1, 1000), st.floats(0.1, 8))
def test_the_search_lands_just_below_a_sharp_limit(limit, guess):
    tried = []
    rate, _ = search(lambda rate: tried.append(rate) or rate <= limit, limit * guess, 0.05, 12)
    assert limit / 1.05 <= rate <= limit
    assert tried.count(rate) == 2


def test_a_rate_that_fails_its_confirmation_is_not_the_answer():
    tried = []

    def lucky_once(rate):
        tried.append(rate)
        return rate <= 9.7 or (rate == 10 and tried.count(10) == 1)

    assert 9.2 < search(lucky_once, 10, 0.05, 12)[0] <= 9.7


@pytest.mark.parametrize("passes, why", [(True, "not settled"), (False, "no rate met")])
def test_a_search_that_finds_no_limit_gives_no_number(passes, why):
    rate, note = search(lambda rate: passes, 1, 0.05, 6)
    assert rate is None and why in note


@pytest.mark.slow
@pytest.mark.parametrize("ttft_s", [0.12, 30])
def test_capacity_is_within_a_tenth_of_the_servers_slots(paced, tmp_path, ttft_s):
    """Under the loose SLO, only the growing queue shows an overload."""
    server = paced("--slots", 8, "--ttft-ms", 40, "--itl-ms", 20)
    keys = f"scenario.slo.ttft={ttft_s}", "scenario.duration_s=2.5", "workload.output_len=9"
    results = in_process(tmp_path, *server.overrides, "scenario=capacity", *keys)
    assert figure(results, "max_rate") == pytest.approx(8 / (0.04 + 8 * 0.02), rel=0.1)
    assert len(rows(results.summary, "ttft", "p99")) == figure(results, "probes") <= 12
    assert bool(len(found(results, "stopped_early"))) == (ttft_s < 1)


def test_a_rate_counts_every_turn_of_a_conversation(paced, tmp_path):
    load = "scenario.rate=40", "scenario.arrival=constant", "scenario.duration_s=0.99", "workload.turns=4"
    results = in_process(tmp_path, *paced("--ttft-ms", 1).overrides, *SERVE, *load, "workload.output_len=1")
    assert figure(results, "requests_ok") == 40


def test_an_slo_that_a_lone_request_misses_ends_the_search(paced, tmp_path):
    keys = "scenario.slo.ttft=0.01", "scenario.rate=5", "scenario.warmup=0", "workload.output_len=1"
    results = in_process(tmp_path, *paced().overrides, "scenario=capacity", *keys)
    assert np.isnan(figure(results, "max_rate")) and figure(results, "probes") == 1
    assert "alone" in found(results, "no_max_rate")["detail"].item()


@pytest.mark.parametrize("seed, distinct", [("null", 4), ("7", 2)])
def test_a_running_server_gets_the_same_prompts_twice_only_with_a_seed_and_a_warning(paced, tmp_path, seed, distinct):
    server = paced("--log-requests")
    for name in "ab":
        keys = f"workload.seed={seed}", "scenario.num_requests=2", "workload.output_len=1"
        results = in_process(tmp_path / name, *server.overrides, *SERVE, *keys)
    assert len({str(body["prompt"]) for body in server.log()["body"]}) == distinct
    assert len(found(results, "cache_not_reset")) == (seed != "null")
