"""The capacity search: alone, and on an engine whose limit is known."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bench.analysis.metrics.queueing import keeps_rising, queue_grows, rises
from llm_bench.scenarios.rate_search import find_bracket
from tests.helpers import figure, file_of, found, in_process, raw, rows, said
from tests.virtual import Batching, Queue, VirtualEngine

CONSTANT = "scenario=capacity", "scenario.arrival=constant"


@given(st.floats(0.1, 1000), st.floats(0.1, 8))
def test_the_search_confirms_a_narrow_bracket_around_a_sharp_limit(limit, guess):
    found = find_bracket(lambda rate: rate <= limit, limit * guess, 0.05, 16)
    passed, missed = found.bracket
    assert passed <= limit < missed <= passed * 1.05
    assert found.count(passed, True) == found.count(missed, False) == 2


def limit_of_one(false_outcomes):
    numbers = itertools.count()
    return lambda rate: false_outcomes.get(next(numbers), rate <= 1)


@pytest.mark.slow
@pytest.mark.parametrize("false_outcome", [False, True])
def test_one_false_probe_anywhere_does_not_move_the_answer(false_outcome):
    for guess, wrong in itertools.product(np.geomspace(0.04, 4, 60), range(16)):
        found = find_bracket(limit_of_one({wrong: false_outcome}), guess, 0.05, 16)
        assert found.bracket or false_outcome, found.probes  # a pause can only make a probe miss
        assert not found.bracket or 1 / 1.05 <= found.bracket.passed <= 1, found.probes


@pytest.mark.parametrize("passes, why", [(True, "not settled"), (False, "no rate met")])
def test_a_search_that_finds_no_limit_gives_no_number(passes, why):
    found = find_bracket(lambda rate: passes, 1, 0.05, 6)
    assert found.bracket is None and why in found.why_not


@pytest.mark.parametrize("ttft_s", [0.12, 30])
@pytest.mark.parametrize("slots", [1, 8])
def test_capacity_is_within_its_precision_of_the_engines_limit(tmp_path, slots, ttft_s):
    """Under the loose SLO, only the growing queue shows an overload."""
    engine = Queue(ttft_s=0.04, tpot_s=0.02, slots=slots)
    keys = *CONSTANT, f"scenario.slo.ttft={ttft_s}", "workload.output_len=9"
    results = in_process(tmp_path, *keys, backend=engine)
    limit = slots / (0.04 + 8 * 0.02)
    assert limit / 1.05 <= figure(results, "max_rate") <= limit * 1.005
    assert limit < figure(results, "min_missed_rate") <= figure(results, "max_rate") * 1.05
    stopped = raw(results, "trials.csv").query("kind == 'measure'")["stopped"].sum()
    assert bool(stopped) == (ttft_s < 1)
    for metric, stat in (("ttft", "p99"), ("slo_attainment", None), ("output_throughput", None)):
        assert (
            rows(results.summary.dropna(subset="probe"), metric, stat)["value"].count()
            == figure(results, "probes") - stopped
        )


class Pausing(VirtualEngine):
    """It stands still for a second when it gets its `at`-th request."""

    def __init__(self, at):
        super().__init__(ttft_s=0.04, tpot_s=0.01, slots=1)
        self.at, self.paused_until = at, 0.0

    def submit(self, id, job):
        if len(self.seen) == self.at:
            self.paused_until = self.time + 1
        super().submit(id, job)
        for running in self.running.values():
            running.next_token_at = max(running.next_token_at, self.paused_until)


@pytest.mark.slow
@pytest.mark.parametrize("at", [30, 100, 290, 480, 700, 900])
def test_a_pause_anywhere_in_the_search_does_not_move_the_capacity(tmp_path, at):
    keys = *CONSTANT, "scenario.slo.ttft=0.15", "workload.output_len=2", "workload.input_len=4"
    results = in_process(tmp_path, *keys, backend=(engine := Pausing(at)))
    assert engine.paused_until and 20 / 1.05 <= figure(results, "max_rate") <= 20.1


def test_a_probe_runs_for_as_long_as_it_needs_whatever_minimum_is_given(tmp_path):
    keys = "scenario.slo.ttft=0.3", "scenario.duration_s=3", "scenario.num_requests=40", "workload.output_len=9"
    results = in_process(tmp_path, *CONSTANT, *keys, backend=Queue(0.04, 0.04, slots=8))
    whole = raw(results, "trials.csv").query("kind == 'measure' and stopped == 0")
    assert (whole["end_s"] - whole["start_s"]).min() >= 20 * 0.36 - 0.1


def test_a_rate_from_probes_that_the_user_has_cut_short_says_so(tmp_path):
    keys = "scenario=capacity", "scenario.slo.ttft=0.4", "scenario.time_limit_s=10", "workload.output_len=1"
    assert "may be too high" in said(in_process(tmp_path, *keys, "workload.input_len=4", backend=Queue(0.1, slots=1)))


def bursty_file(folder):
    """Its first quarter is three times as light as the rest."""
    lengths = np.random.default_rng(0).integers(1, 4, 4000) * np.repeat([1, 3], [1000, 3000])
    return file_of(folder, *({"input_len": 4, "output_len": int(length)} for length in lengths))


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine, keys",
    [
        (lambda: Queue(0.06, 0.01, slots=1), ["scenario.slo.ttft=0.4"]),
        (lambda: Queue(0.04, 0.04, slots=8), ["scenario.slo.ttft=0.25"]),
        (lambda: Queue(0.2, 0.05, slots=4), ["scenario.slo.ttft=1", "workload.turns=4", "workload.think_s=15"]),
        pytest.param(
            lambda: Queue(0.04, 0.04, slots=8),
            ["scenario.slo.ttft=0.5", "workload.output_spread=1"],
            marks=pytest.mark.extended,
        ),
        pytest.param(
            lambda: Queue(0.04, 0.04, slots=8), ["scenario.slo.ttft=0.5", bursty_file], marks=pytest.mark.extended
        ),
        pytest.param(lambda: Batching(0.02, 0.01), ["scenario.slo.tpot=0.15"], marks=pytest.mark.extended),
        pytest.param(
            lambda: Queue(0.2, 0.8, slots=8),
            ["scenario.slo.ttft=2", "workload.output_spread=1"],
            marks=pytest.mark.extended,
        ),
        pytest.param(lambda: Queue(0.2, 0.2, slots=8), ["scenario.slo.ttft=5"], marks=pytest.mark.extended),
    ],
    ids=["one slot", "eight slots", "conversations", "varied lengths", "a file", "batching", "slow", "a deep queue"],
)
def test_a_long_serve_meets_the_slo_at_max_rate_and_not_at_15_percent_more(tmp_path, engine, keys):
    if callable(keys[-1]):
        keys, size = [keys[0], *keys[-1](tmp_path)], 4000
    else:
        keys, size = [*keys, "workload.input_len=4", "workload.output_len=5"], 10_000
    search = in_process(tmp_path / "search", "scenario=capacity", *keys, backend=engine())
    assert "poisson" in said(search).partition(". ")[0]

    def attainment(factor):
        load = "scenario=serve", f"scenario.rate={factor * figure(search, 'max_rate')}", f"scenario.num_requests={size}"
        runs = (
            in_process(tmp_path / f"{factor}-{repeat}", *load, f"repeat={repeat}", *keys, backend=engine())
            for repeat in range(math.ceil(10_000 / size))
        )
        return np.mean([figure(run, "slo_attainment") for run in runs])

    # Misses come in bursts, so even this long a run has a standard error of about 0.4 points.
    assert attainment(1) > 0.99 - 0.008 and attainment(1.15) < 0.99


@pytest.mark.parametrize("is_overloaded", [False, True])
def test_rows_that_grow_longer_are_no_growing_queue(is_overloaded):
    due = np.linspace(0, 100, 1000)
    tokens = np.random.default_rng(0).integers(1, 50, 1000) + due // 2
    ttft_s = 0.04 + 0.1 * due * is_overloaded
    assert queue_grows(due, ttft_s, ttft_s + 0.02 * tokens, [np.ones(1000), tokens], rate=10) == is_overloaded


def test_a_hiccup_at_the_end_of_a_probe_is_no_growing_queue():
    time = np.linspace(0, 3, 64)
    hiccup, overload = 0.04 + 0.3 * (time > 2.5), 0.04 + 0.01 * time
    assert rises(time, hiccup) and not keeps_rising(time, hiccup) and keeps_rising(time, overload)


def test_an_slo_that_a_lone_request_misses_ends_the_search(tmp_path):
    keys = "scenario.slo.ttft=0.01", "scenario.rate=2", "scenario.warmup=0", "workload.output_len=1"
    results = in_process(tmp_path, "scenario=capacity", *keys, backend=VirtualEngine(ttft_s=0.05))
    assert np.isnan(figure(results, "max_rate")) and figure(results, "probes") == 1
    assert "alone" in found(results, "no_max_rate")["detail"].item()


@pytest.mark.slow
@pytest.mark.timing
def test_capacity_of_a_real_server_is_within_a_tenth_of_its_limit(paced, tmp_path):
    server = paced("--slots", 8, "--ttft-ms", 40, "--itl-ms", 20)
    keys = "scenario.slo.ttft=0.12", "scenario.duration_s=2.5", "workload.output_len=9"
    results = in_process(tmp_path, *server.overrides, *CONSTANT, *keys)
    assert figure(results, "max_rate") == pytest.approx(8 / (0.04 + 8 * 0.02), rel=0.1)


def test_a_queue_that_grows_at_one_replica_of_two_is_seen():
    time = np.linspace(0, 8, 100)
    assert keeps_rising(time, 0.05 + 0.1 * time * (np.arange(100) % 2))


def test_probes_that_scatter_by_more_than_the_precision_still_give_a_bracket():
    """Each probe sees a limit that is off by 10%."""
    rng = np.random.default_rng(0)
    found = [find_bracket(lambda rate: rate < rng.lognormal(0, 0.1), 0.7, 0.05, 24).bracket for _ in range(300)]
    assert found.count(None) <= 1 and np.median([each.passed for each in found if each]) == pytest.approx(
        0.97, abs=0.04
    )
