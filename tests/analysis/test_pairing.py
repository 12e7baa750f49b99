"""Ratios from rounds, on stored trials of known lengths."""

import math

import numpy as np
import pytest
import scipy.stats

import llm_bench
from tests.helpers import edit_info
from tests.rounds import BASE, launches, stored_rounds


def row_of(folder, metric="decode_latency", **options):
    (row,) = llm_bench.compare(folder, by="side", metrics=[metric], **options).table.itertuples()
    return row


def test_each_launch_gives_the_mean_of_its_rounds_log_ratios_and_the_interval_comes_from_launches(tmp_path):
    stored_rounds(tmp_path, {"a": [[1, 4], [2, 2], [1, 1]], "b": [[1.1, 4], [2.2, 2.4], [1, 1.05]]})
    logs = [math.log(1.1) / 2, math.log(1.1 * 1.2) / 2, math.log(1.05) / 2]
    row = row_of(tmp_path)
    assert (row.paired, row.rounds, row.ratio) == (True, 6, pytest.approx(math.exp(np.mean(logs))))
    assert (row.ci_low, row.ci_high) == pytest.approx(np.exp(scipy.stats.ttest_1samp(logs, 0).confidence_interval()))


def test_many_steady_rounds_do_not_outweigh_launches_that_disagree(tmp_path):
    stored_rounds(tmp_path, {"a": [[1.0] * 20] * 3, "b": [[offset] * 20 for offset in (1.09, 1.2, 0.98)]})
    assert row_of(tmp_path).verdict == "inconclusive"


def test_only_the_rounds_that_both_ran_are_compared(tmp_path):
    stored_rounds(tmp_path, {"a": [[1, 1, 1.05]] * 3, "b": [[1.2, 1.2]] * 3})
    assert (row_of(tmp_path).rounds, row_of(tmp_path).ratio) == (6, pytest.approx(1.2))


def test_launches_that_were_not_loaded_together_are_compared_as_wholes(tmp_path):
    stored_rounds(tmp_path, {"a": [[1, 3]] * 2, "b": [[2, 2]] * 2})
    for run in tmp_path.glob("runs/b-*"):
        edit_info(run, lambda info: info["interleaving"].update(id="another"))
    assert row_of(tmp_path).ratio == pytest.approx(1)


@pytest.mark.parametrize("stall", [6.0, 4.5])
def test_a_rare_long_stall_does_not_pass_as_a_small_slowdown(tmp_path, stall):
    """By its rounds the candidate is under 4% slower, but it takes 7% or 10% longer over all."""
    stalling = [[offset] * 49 + [stall] for offset in (1.0, 1.002, 0.998, 1.0)]
    stored_rounds(tmp_path, {"a": [[1.0] * 50] * 4, "b": stalling})
    row = row_of(tmp_path)
    assert (row.verdict, row.ratio) == ("regression", pytest.approx((49 + stall) / 50, rel=1e-3))


def test_the_starts_of_engines_that_loaded_together_are_not_compared(tmp_path):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(1.0)})
    row = row_of(tmp_path, "load_time")
    assert row.verdict == "inconclusive" and "starts were not alike" in row.reason


@pytest.mark.parametrize("stalls, factor, verdict", [("a", 1.12, "regression"), ("b", 1.0, "pass")])
def test_rare_stalls_on_one_side_do_not_move_the_ratio_of_medians(tmp_path, stalls, factor, verdict):
    rounds = {side: [1.0] * 7 + [2.6 if side == stalls else 1.0] for side in "ab"}
    stored_rounds(tmp_path, {"a": [rounds["a"]] * 4, "b": launches(factor, rounds=rounds["b"])})
    row = row_of(tmp_path, "e2e_latency")
    assert (row.verdict, row.ratio) == (verdict, pytest.approx(factor, rel=1e-3))


def test_losing_requests_is_no_way_to_pass(tmp_path):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(1.0)}, failing="b")
    _, row = llm_bench.compare(tmp_path, by="side", metrics=["e2e_latency"]).table.itertuples()
    assert row.verdict == "inconclusive" and "33.3% of the candidate's requests failed" in row.reason


def test_one_long_stall_in_one_launch_keeps_the_gate_open(tmp_path):
    """It makes the candidate 3% slower over all, which is within the tolerance. The next launch may have two."""
    stored_rounds(tmp_path, {"a": [[1.0] * 50] * 4, "b": [[1.0] * 49 + [7.0], *[[1.0] * 50] * 3]})
    row = row_of(tmp_path)
    assert (row.verdict, row.ratio) == ("inconclusive", pytest.approx(1.12**0.25))


@pytest.mark.parametrize("factor, verdict", [(1.0, "inconclusive"), (1.3, "regression")])
def test_what_may_hide_a_slowdown_allows_no_pass(tmp_path, factor, verdict):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(factor)})
    with (tmp_path / "runs/b-1/findings.csv").open("a") as file:
        file.write(",busy_while_waiting,warning,the reason\n")
    assert row_of(tmp_path).verdict == verdict
