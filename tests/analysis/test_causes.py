"""The cause of a difference, on engines that differ in one known way."""

import pytest

import llm_bench
from tests.helpers import in_process, said
from tests.stepping import Stepping, stepped
from tests.virtual import VirtualEngine

KEY = "backend.engine_args.seed"
LENGTHS = "workload.input_len=20", "workload.output_len=10", "scenario.warmup=0"
BATCH = "scenario.batch_size=12", "scenario.iterations=1", *LENGTHS
CLOSED = "scenario=serve", "scenario.concurrency=12", "scenario.num_requests=48", *LENGTHS
OPEN = "scenario=serve", "scenario.rate=35", "scenario.num_requests=120", *LENGTHS
PLANTS = {
    "model": ({}, {"step_s": 0.013, "token_s": 0.0013}),
    "between_steps": ({}, {"gap_s": 0.008}),
    "front_end": ({}, {"way_out_s": 0.12}),
    "queueing": ({}, {"seats": 4}),
    "batching": ({}, {"budget": 12}),
    "preemption": ({}, {"blocks": 10, "preempts_at": 1}),
    "cache": ({"cached": 15}, {}),
}


def causes(folder, metric):
    return llm_bench.compare(folder, by=KEY, metrics=[metric]).table


@pytest.mark.parametrize("cause", PLANTS)
@pytest.mark.parametrize(
    "load", [BATCH, pytest.param(CLOSED, marks=pytest.mark.slow), pytest.param(OPEN, marks=pytest.mark.slow)]
)
def test_a_planted_slowdown_gets_its_cause(tmp_path, cause, load):
    stepped(tmp_path, dict(enumerate(PLANTS[cause])), *load)
    (line,) = causes(tmp_path, "output_throughput" if load is BATCH else "e2e_latency:mean").itertuples()
    assert (line.cause, abs(line.ratio - 1) > 0.04) == (cause, True)


def test_the_sentence_has_the_share_and_the_evidence(tmp_path):
    """The last of 12 takes 10 + 240 + 90 ms. With 8 seats it waits 260 ms, and then takes 10 + 80 + 90."""
    results = stepped(tmp_path, {0: {"seats": 12}, 1: {"seats": 8}}, *BATCH)
    assert "All of that is time in the queue: at most 8 requests ran at once, against 12." in said(results)


def test_a_faster_candidate_is_explained_too(tmp_path):
    results = stepped(tmp_path, {0: {}, 1: {"step_s": 0.008, "token_s": 0.0008}}, *BATCH)
    assert "All of that is from the model's speed: steps of the same shape took 20% less time." in said(results)


def test_a_share_is_that_of_the_difference(tmp_path):
    """Ten steps gain 9 ms each, and the front end 10 ms."""
    stepped(tmp_path, {0: {}, 1: {"step_s": 0.019, "way_in_s": 0.01}}, *BATCH)
    (line,) = causes(tmp_path, "output_throughput").itertuples()
    assert (line.cause, line.cause_share) == ("model", pytest.approx(0.9, abs=0.002))


def test_two_causes_of_one_size_are_mixed_evidence(tmp_path):
    results = stepped(tmp_path, {0: {}, 1: {"step_s": 0.015, "way_in_s": 0.05}}, *BATCH)
    assert "The evidence on the cause of that is mixed, with 50% " in said(results)
    assert causes(tmp_path, "output_throughput")["cause"].isna().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("base", "candidate"), [({"seats": 10}, {"seats": 11}), ({"budget": 29}, {"budget": 32}), ({"cached": 2}, {})]
)
def test_the_queue_that_a_slower_model_brings_about_is_not_put_down_to_another_change(tmp_path, base, candidate):
    load = "scenario=serve", "scenario.rate=33", "scenario.arrival=constant", "scenario.num_requests=300", *LENGTHS
    stepped(tmp_path, {0: base, 1: candidate | {"step_s": 0.0115, "token_s": 0.00115}}, *load, repeats=2)
    (line,) = causes(tmp_path, "e2e_latency:mean").fillna({"cause": ""}).itertuples()
    assert line.ratio > 1.3 and line.cause in ("model", "")


def test_more_seats_are_no_cause_of_queueing(tmp_path):
    """With 4 seats a request decodes beside 4 prefills, and with 12 beside all of them."""
    stepped(tmp_path, {0: {"seats": 4, "budget": 40}, 1: {"seats": 12, "budget": 40}}, *BATCH)
    assert causes(tmp_path, "tpot")["cause"].tolist() == ["batching"]


def test_each_figure_has_its_own_cause(tmp_path):
    stepped(tmp_path, {0: {}, 1: {"gap_s": 0.004, "way_in_s": 0.1}}, *BATCH)
    table = llm_bench.compare(tmp_path, by=KEY).table.set_index("metric")
    assert table["cause"][["prefill_latency", "decode_latency"]].tolist() == ["front_end", "between_steps"]


def test_no_difference_has_no_cause(tmp_path):
    results = stepped(tmp_path, {0: {}, 1: {}}, *BATCH)
    assert llm_bench.compare(tmp_path, by=KEY).table["cause"].isna().all() and "of that" not in said(results)


def test_a_baseline_is_enough_to_find_the_cause(tmp_path):
    stepped(tmp_path / "old", {0: {}}, *BATCH).write()
    stepped(tmp_path / "new", {0: {"gap_s": 0.008}}, *BATCH)
    table = llm_bench.compare(tmp_path / "old/baseline.json", tmp_path / "new", metrics=["decode_latency"]).table
    assert table["cause"].tolist() == ["between_steps"]


@pytest.mark.slow
@pytest.mark.extended
def test_a_lower_capacity_is_put_down_to_slower_steps(tmp_path):
    search = "scenario=capacity", "scenario.slo.ttft=0.3", "scenario.duration_s=3", "scenario.arrival=constant"
    results = stepped(tmp_path, {0: {}, 1: {"step_s": 0.02, "token_s": 0.002}}, *search, *LENGTHS[:2], repeats=2)
    assert "That seems to be from the model's speed: steps of the same shape took 100% longer." in said(results)


def test_without_steps_it_says_that_no_cause_can_be_given(tmp_path):
    for repeat in range(2):
        for seed in (1, 2):
            engine = VirtualEngine(tpot_s=0.01 * seed + 1e-6 * repeat)
            results = in_process(tmp_path, *BATCH, f"{KEY}={seed}", f"repeat={repeat}", backend=engine, swept=[KEY])
    assert "No cause is given, since no steps were recorded." in said(results)


class TestModes:
    def answer(self, folder, server, **keys):
        engines = {"offline": {"way_in_s": 0.001, "gap_s": 0.0001}, "server": server}
        return said(stepped(folder, engines, *BATCH, key="backend.serving_mode", **keys))

    def test_small_costs_are_given_in_milliseconds_and_leave_the_choice_free(self, tmp_path):
        """A request takes 340 ms in the model, and 1.9 or 3.9 ms outside it."""
        text = self.answer(tmp_path, {"way_in_s": 0.003, "gap_s": 0.0001})
        assert text.startswith("Use whichever mode suits your program: their own costs differ by at most 0.6%")
        assert "is 0.6% for offline and 1.1% for server." in text and "server 3.0 ms [" in text
        assert "0.10 ms [" in text

    def test_a_large_cost_is_a_ranking_with_its_cause(self, tmp_path):
        text = self.answer(tmp_path, {"way_in_s": 0.101, "gap_s": 0.0001})
        assert text.startswith("server is slower than offline") and "Use whichever" not in text
        assert "All of that is time in the front end: 101 ms passed outside the core, against 1 ms." in text

    def test_a_ratio_that_is_wide_open_is_not_left_out(self, tmp_path):
        for repeat, factor in enumerate((1.3, 2.6, 1.7)):
            for mode, times in (("offline", 1), ("server", factor)):
                keys = f"backend.serving_mode={mode}", f"repeat={repeat}"
                engine = Stepping(0.01 * times, 0.001 * times, way_in_s=0.001)
                results = in_process(tmp_path, *BATCH, *keys, backend=engine, swept=["backend.serving_mode"])
        assert "is not known yet, as its output_throughput may differ by up to" in said(results)

    def test_one_launch_gives_no_advice(self, tmp_path):
        assert "Use whichever" not in self.answer(tmp_path, {"way_in_s": 0.003}, repeats=1)
