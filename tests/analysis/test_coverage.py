"""An interval covers what would differ if the experiment ran again, the luck of its arrivals and lengths included."""

import itertools

import numpy as np
import pytest

import llm_bench
from benchmarks.coverage import latencies, simulate, true_latency
from llm_bench.load.arrivals import arrival_seed, arrivals
from tests.helpers import edit_info, found, in_process, measured_requests, rows
from tests.virtual import VirtualEngine


def test_each_repeat_has_new_draws_and_each_case_the_same(tmp_path):
    def draws(name, repeat, tpot_s):
        keys = "scenario=serve", "scenario.rate=20", "scenario.num_requests=12", "workload.output_spread=0.5"
        results = in_process(tmp_path / name, *keys, f"repeat={repeat}", backend=VirtualEngine(tpot_s=tpot_s))
        requests = measured_requests(results)
        return np.diff(requests["due_s"]), requests["output_tokens"].tolist()

    first, other_case, other_repeat = draws("a", 1, 0.01), draws("b", 1, 0.02), draws("c", 2, 0.01)
    assert first[0] == pytest.approx(other_case[0], abs=1e-6) and first[1] == other_case[1]
    assert first[0] != pytest.approx(other_repeat[0], abs=1e-3) and first[1] != other_repeat[1]


def test_a_launch_on_a_known_queue_gives_what_the_simulation_does(tmp_path):
    keys = "scenario=serve", "scenario.rate=0.6", "scenario.num_requests=200", "workload.output_len=1", "repeat=3"
    results = in_process(tmp_path, *keys, backend=VirtualEngine(ttft_s=1.0, slots=1))
    simulated = latencies(np.array(list(arrivals(200, 0.6, "poisson", 1.0, arrival_seed(0, 3, 0)))))
    assert rows(results.summary, "e2e_latency", "p90")["value"].item() == pytest.approx(np.quantile(simulated, 0.9))
    p99 = rows(results.summary, "e2e_latency", "p99").iloc[0]
    assert np.isnan(p99["value"]) and "bursts" in p99["note"]


def test_erlangs_formula_agrees_with_a_long_run():
    long_run = latencies(np.random.default_rng(0).exponential(1 / 0.6, 2_000_000).cumsum())
    assert np.quantile(long_run, [0.5, 0.99]) == pytest.approx(
        [true_latency(0.6, 0.5), true_latency(0.6, 0.99)], rel=0.02
    )


@pytest.mark.slow
def test_intervals_of_p50_and_p99_cover_the_queues_true_latency_about_95_times_in_100():
    for stat, covered in simulate(load=0.6, requests=5000, launches=5, experiments=300).coverage.items():
        assert min(covered) > 0.9, stat


def test_launches_that_are_too_short_for_the_queues_p99_give_none():
    assert simulate(load=0.8, requests=500, launches=5, experiments=50).withheld == 1
    assert simulate(load=0.6, requests=10_000, launches=5, experiments=20).withheld == 0


@pytest.mark.slow
def test_two_experiments_are_paired_by_their_draws_unless_one_replayed_a_single_draw(tmp_path):
    keys = "scenario=serve", "scenario.rate=16", "scenario.num_requests=30", "workload.output_len=2"
    for side, repeat in itertools.product("ab", range(3)):
        in_process(tmp_path / side, *keys, f"repeat={repeat}", backend=VirtualEngine(slots=1))
    assert llm_bench.compare(tmp_path / "a", tmp_path / "b").verdict == "pass"
    for run in tmp_path.glob("a/runs/*"):
        edit_info(run, lambda info: info.pop("environment"))
    assert llm_bench.compare(tmp_path / "a", tmp_path / "b").verdict == "inconclusive"
    assert len(found(llm_bench.read(tmp_path / "a"), "same_draws")) == 2
