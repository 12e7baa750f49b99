"""What the command prints: the failures, the answer, and one table that fits the screen."""

import re

import pytest

import llm_bench
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import LaunchValue
from llm_bench.reporting.charts.parts import Look, Mark, listed
from llm_bench.reporting.numbers import show, show_ratio
from tests.helpers import edit_info, planted, printed, said
from tests.reporting.experiments import STEADY, capacity_sweep, lossy_sweep, rate_curve, swept
from tests.rounds import BASE, launches, stored_rounds


def on_one_screen(results):
    lines = printed(results).splitlines()
    assert len(lines) <= 45 and max(len(line) for line in lines[:-1]) <= 120  # the last has the folder's path
    return lines


def test_lost_requests_come_first_as_a_total_and_get_no_verdict(tmp_path):
    results = lossy_sweep(tmp_path)
    lines, text = on_one_screen(results), said(results)
    # One slot serves a request in 0.1 s. At 100 a second, the nth ends 0.1 + 0.09 n s after it was due.
    assert lines[0].startswith("failure: requests_failed (timeout_s=0.35): ") and "at rate=100," in text
    failed = int(results.requests["status"].ne("ok").sum())
    assert failed > 30 and f"{failed} of 80 requests failed" in text and "successes only" in text
    assert not [line for line in lines if line.split()[1:2] == ["100"] and re.search(r"x\d|better|faster", line)]


def test_a_capacity_sweep_opens_with_its_ranking_and_gives_each_probes_reason(tmp_path):
    results = capacity_sweep(tmp_path)
    lines, text = on_one_screen(results), said(results)
    rate = float(re.match(r"The highest rate within the SLO \(ttft 300 ms, for 99% of requests\) is ([\d.]+)", text)[1])
    assert 38 <= rate <= 41 and "with constant arrivals, reached by seed=4; at" in text  # four slots of 0.1 s
    assert [line.split()[0] for line in lines if line.startswith("seed=") and "  " in line] == [
        "seed=4",
        "seed=2",
        "seed=1",
    ]
    assert re.search(r"Probes of seed=1: met at [\d., ]+;.* ttft p99 was over its limit at", text)


def test_a_curve_has_a_row_for_each_rate_and_says_where_the_slo_ends(tmp_path):
    results = rate_curve(tmp_path)
    assert [line.split()[0] for line in on_one_screen(results) if "tokens/s" in line] == ["2", "5", "8", "20"]
    # At 20 a second the nth request waits 0.04 + 0.05 n s, so 6 of the 100 are within 0.3 s.
    assert said(results).startswith(
        "At least 99% of requests met the SLO (ttft 300 ms) up to rate=8; at rate=20, 6.0% did"
    )


def test_a_sweep_of_rates_names_every_case_and_compares_at_each_rate(tmp_path):
    cases = [(f"scenario.rate={rate}", f"workload.seed={seed}") for rate in (2, 5) for seed in (1, 2)]
    results = swept(tmp_path, cases, "scenario=serve", "scenario.num_requests=5", repeats=2)
    assert set(results.summary["label"]) == {f"seed={seed} rate={rate}" for rate in (2, 5) for seed in (1, 2)}
    rows = [line.split()[:2] for line in on_one_screen(results) if "tokens/s" in line]
    assert rows == [["seed=1", "2"], ["seed=2", "2"], ["seed=1", "5"], ["seed=2", "5"]]


def test_one_case_has_its_interval_its_count_its_window_and_its_offered_rate(tmp_path):
    keys = "scenario=serve", "scenario.rate=4", "scenario.arrival=constant", "scenario.num_requests=9"
    text = said(swept(tmp_path, [()], *keys, repeats=2))
    assert text.startswith("9 requests were served in 2.1 s, offered at 4 requests/s, on average over 2 launches.")
    assert "e2e_latency p50 is 100 ms (95% interval 100 ms to 100 ms)" in text


def test_a_case_that_failed_at_its_start_has_a_row_and_the_new_base_is_said(tmp_path, template):
    planted(tmp_path, template, {1: [1], 2: [1, 1.01], 3: [2, 2.02]})
    edit_info(tmp_path / "runs/1-r0", lambda info: info.update(status="failed", error="no such model", settings=None))
    (tmp_path / "runs/1-r0/trials.csv").write_text(
        (tmp_path / "runs/1-r0/trials.csv").read_text().splitlines()[0] + "\n"
    )
    results = llm_bench.read(tmp_path)
    lines = on_one_screen(results)
    assert lines[0] == "error: run_failed (1): no such model" and ["1", "no", "result:", "failed"] in map(
        str.split, lines
    )
    assert "The first case, 1, has no results, so 2 is the base." in lines


def test_a_damaged_first_launch_does_not_change_the_base(tmp_path, template):
    planted(tmp_path, template, {1: [1, 1.01, 1], 2: [2, 2.02, 2]})
    order = [f"{case}-r{repeat}" for repeat in range(3) for case in (1, 2)]
    (tmp_path / "experiment.json").write_text(str({"schema_version": 2, "id": "x", "runs": order}).replace("'", '"'))
    (tmp_path / "runs/1-r0/run.json").write_text("{")
    text = said(llm_bench.read(tmp_path))
    assert text.startswith("error: run_damaged (1-r0)") and "2 is slower than 1" in text


def test_many_cases_with_long_names_still_fit(tmp_path):
    cases = {f"{'a long name ' * 6}{number}": launches(1 + number / 10)[:2] for number in range(5)}
    assert "case 5: a long name" in "\n".join(on_one_screen(stored_rounds(tmp_path, cases)))


def test_a_difference_too_small_to_matter_is_called_that(tmp_path):
    text = said(stored_rounds(tmp_path, {"a": BASE, "b": launches(0.996, offsets=[1, 1.0001, 0.9999, 1])}))
    assert "] negligible" in text and text.startswith("b is the same as a within 0.5%")


@pytest.mark.parametrize(
    "numbers, text",
    [
        ((0.1065, 0.106, 0.107), "0.11 [0.10, 0.11]"),
        ((0.004, 0.0031, 0.0052), "0.0040 [0.0031, 0.0052]"),
        ((1, 1, 1), "1.000 [1.000, 1.000]"),
    ],
)
def test_a_ratio_lies_inside_its_interval_with_the_same_decimals(numbers, text):
    assert show_ratio(*numbers) == text


def test_rounding_hides_no_miss_and_gives_no_exponent():
    assert (show(0.99996, "share"), show(999.7, "tokens/s")) == ("99.9%", "1,000 tokens/s")


def test_each_length_has_its_own_reach_within_the_slo(tmp_path):
    keys = "scenario.rate=[2,8,20]", "scenario.slo.ttft=0.3", "workload.output_len=[1,7]"
    text = said(swept(tmp_path, [()], *STEADY, *keys))
    # One token takes 0.04 s, so one slot serves 25 such requests a second.
    assert (
        "With output_len=1, at least 99% of requests met the SLO (ttft 300 ms) at every rate tried, up to 20." in text
    )
    assert "With output_len=7, at least 99% of requests met the SLO (ttft 300 ms) up to rate=8;" in text


def test_of_many_cases_the_highest_and_the_lowest_reach_are_told(tmp_path):
    cases = [(f"workload.seed={seed}",) for seed in (1, 2, 3, 4)]
    keys = *STEADY, "scenario.rate=[8,18,35]", "scenario.slo.ttft=0.1"
    text = said(swept(tmp_path, cases, *keys, slots=lambda case: int(case[0][-1])))
    assert "(ttft 100 ms) up to rate=35 for seed=4, but up to rate=8 for seed=1." in text


def test_a_point_that_failed_does_not_hide_the_others_and_never_flatters_its_case(tmp_path):
    def sides(factor):
        return {label: [{1: own, 2: own} for own in runs] for label, runs in (("a", BASE), ("b", launches(factor)))}

    slower = said(stored_rounds(tmp_path / "slower", sides(2), failing=["b"]))
    assert "b is slower than a, with output_throughput 50% lower at batch_size=2" in slower
    assert "leaving out batch_size=1 (33.3% of b's requests failed" in slower
    faster = said(stored_rounds(tmp_path / "faster", sides(0.5), failing=["b"]))
    assert "Whether b is faster or slower than a is not known (33.3% of b's requests failed" in faster


def test_cases_that_share_no_point_with_the_first_are_compared_with_each_other(tmp_path):
    cases = {"a": [{1: own} for own in BASE], "b": [{2: own} for own in BASE], "c": [{2: own} for own in launches(2)]}
    text = said(stored_rounds(tmp_path, cases))
    assert text.startswith("c is slower than b, with output_throughput 50% lower") and "Ratios are to b," in text
    assert "a shares no point with another case." in text


def test_a_long_table_keeps_the_highest_load_and_says_what_it_leaves_out(tmp_path):
    cases = {label: [{size: [1.0] for size in range(1, 21)}] for label in "ab"}
    lines = on_one_screen(stored_rounds(tmp_path, cases))
    sizes = [line.split()[1] for line in lines if line.startswith("b ") and "tokens/s" in line]
    assert (len(sizes), sizes[0], sizes[-1]) == (12, "1", "20") and "also has 16 more rows." in " ".join(lines)


def test_a_search_without_an_answer_says_why(tmp_path):
    keys = "scenario=capacity", "scenario.slo.ttft=0.01", "scenario.duration_s=2", "workload.input_len=4"
    assert "The search found no highest rate: no rate met the SLOs" in said(swept(tmp_path, [()], *keys))


def test_the_interval_of_a_share_ends_at_all():
    launches = [LaunchValue(catalog.SLO_ATTAINMENT, value) for value in (0.9, 1, 1)]
    # The standard error is 1/30, and Student's t for 2 degrees of freedom is 4.303.
    assert Cell(None, launches).interval == pytest.approx(((29 - 4.303) / 30, 1), abs=1e-4)


def test_long_labels_in_a_chart_stay_apart():
    marks = [Mark(Look(0, ""), f"{'x' * 40} size={size} {'y' * 40}", "", 1.0) for size in (1, 2)]
    first, second = listed("", marks, {}, as_bars=True).layout["annotations"]
    assert "size=1" in first["text"] and "size=2" in second["text"]
