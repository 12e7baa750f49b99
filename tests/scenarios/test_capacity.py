"""The capacity search: alone, and on an engine whose limit is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bench.scenarios.rate_search import search
from tests.helpers import figure, found, in_process, rows
from tests.virtual import VirtualEngine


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


@pytest.mark.parametrize("ttft_s", [0.12, 30])
@pytest.mark.parametrize("slots", [1, 8])
def test_capacity_is_within_its_precision_of_the_engines_limit(tmp_path, slots, ttft_s):
    """Under the loose SLO, only the growing queue shows an overload, and it must grow by 2.5% to count."""
    engine = VirtualEngine(ttft_s=0.04, tpot_s=0.02, slots=slots)
    results = in_process(
        tmp_path, "scenario=capacity", f"scenario.slo.ttft={ttft_s}", "workload.output_len=9", backend=engine
    )
    limit = slots / (0.04 + 8 * 0.02)
    assert limit / 1.05 <= figure(results, "max_rate") <= limit * 1.026
    assert len(rows(results.summary, "ttft", "p99")) == figure(results, "probes") <= 12
    assert bool(len(found(results, "stopped_early"))) == (ttft_s < 1)


def test_an_slo_that_a_lone_request_misses_ends_the_search(tmp_path):
    keys = "scenario.slo.ttft=0.01", "scenario.rate=5", "scenario.warmup=0", "workload.output_len=1"
    results = in_process(tmp_path, "scenario=capacity", *keys, backend=VirtualEngine(ttft_s=0.05))
    assert np.isnan(figure(results, "max_rate")) and figure(results, "probes") == 1
    assert "alone" in found(results, "no_max_rate")["detail"].item()


@pytest.mark.slow
def test_capacity_of_a_real_server_is_within_a_tenth_of_its_limit(paced, tmp_path):
    server = paced("--slots", 8, "--ttft-ms", 40, "--itl-ms", 20)
    keys = "scenario.slo.ttft=0.12", "scenario.duration_s=2.5", "workload.output_len=9"
    results = in_process(tmp_path, *server.overrides, "scenario=capacity", *keys)
    assert figure(results, "max_rate") == pytest.approx(8 / (0.04 + 8 * 0.02), rel=0.1)
