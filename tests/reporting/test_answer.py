"""The sentences that the console, the page and a comparison open with."""

import pytest

import llm_bench
from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.results.overview import Overview
from llm_bench.cli import execute
from llm_bench.reporting.answers import experiment
from llm_bench.workflows.gate.answer import gate_answer
from tests.helpers import said
from tests.rounds import BASE, launches, stored_rounds

# The steady launches differ by 0.4%, so their standard error is 0.163%, and Student's t of 3.18 makes that 0.52%.
NOISY = 1.0, 1.1, 0.91, 1.0  # and these give 13%


def answer(results):
    return experiment.answer(Contrasts(Overview(results)))


@pytest.mark.parametrize(
    "candidate, sentence",
    [
        (launches(1.0), "b is the same as a within 0.6% in output_throughput."),
        (launches(1.25), "b is slower than a, with output_throughput 20% lower (95% interval 19% to 21%)."),
        (launches(0.95), "b is faster than a, with output_throughput 5.3% higher (95% interval 4.7% to 5.9%)."),
        (
            launches(1.0, NOISY),
            "Whether b is faster or slower than a is not known yet, as its output_throughput may differ by up to 14%; "
            "about 8 more launches of each case would settle it.",
        ),
    ],
)
def test_an_experiment_says_faster_slower_the_same_or_not_known(tmp_path, candidate, sentence):
    results = stored_rounds(tmp_path, {"a": BASE, "b": candidate})
    assert answer(results) == [sentence] and said(results).startswith(sentence)


def test_one_launch_a_side_gives_no_ratio_anywhere(tmp_path, capsys):
    results = stored_rounds(tmp_path, {"a": BASE[:1], "b": launches(1.37)[:1]}, together=False)
    (sentence,) = answer(results)
    assert "not known yet" in sentence and "repeat='range(5)'" in sentence and "interleave=true" in sentence
    execute(["report", str(tmp_path)])
    execute(["compare", str(tmp_path), "--by", "side"])
    shown = capsys.readouterr().out + (tmp_path / "comparison.md").read_text()
    table = (tmp_path / "report.html").read_text().partition('id="overview"')[2].partition("</table>")[0]
    assert "1.37" not in shown + table and "0.73" not in shown + table and "tpot" in table


def test_differences_in_both_directions_are_both_named(tmp_path):
    def at_two_points(small, large):
        return [{1: one, 8: eight} for one, eight in zip(small, large, strict=True)]

    results = stored_rounds(tmp_path, {"a": at_two_points(BASE, BASE), "b": at_two_points(launches(0.5), launches(2))})
    (sentence,) = answer(results)
    assert "faster than a at 1 of 2 points, with output_throughput 100% higher at batch_size=1 " in sentence
    assert "slower than a at 1 of 2 points, with output_throughput 50% lower at batch_size=8 " in sentence


def test_of_many_cases_the_best_and_the_worst_are_named(tmp_path):
    others = {label: launches(factor) for label, factor in zip("bcde", (1.1, 0.8, 1.5, 1.0), strict=True)}
    winner, gaps = answer(stored_rounds(tmp_path, {"a": BASE, **others}))
    closest, last = gaps.split("; ")
    assert winner == "c is the fastest of the 5 cases." and "slower than c, with output_throughput 20% lower" in closest
    assert last.startswith("d is slower than c, with output_throughput 47% lower")


def test_a_lead_within_the_noise_is_no_win(tmp_path):
    winner, gaps = answer(stored_rounds(tmp_path, {"a": BASE, "b": launches(0.5), "c": launches(0.49, NOISY)}))
    assert winner == "c leads the 3 cases, but is not shown to beat all of them."
    assert gaps.startswith("Whether b is faster or slower than c is not known yet")


def test_a_case_that_lost_requests_is_not_called_faster(tmp_path):
    (sentence,) = answer(stored_rounds(tmp_path, {"a": BASE, "b": launches(0.5)}, failing="b"))
    assert "is not known (33.3% of b's requests failed" in sentence


def test_a_single_case_says_what_it_achieved(tmp_path):
    (sentence,) = answer(stored_rounds(tmp_path, {"a": BASE}))
    assert sentence.startswith("Output throughput is 1.33 tokens/s (95% interval")  # 6 tokens in 4.5 s


def test_a_busy_host_qualifies_the_answer_on_the_console_the_page_and_in_markdown(tmp_path, capsys):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(1.0)}, busy=True)
    for command in (["report", str(tmp_path)], ["compare", str(tmp_path), "--by", "side"]):
        execute(command)
        first, second = capsys.readouterr().out.splitlines()[:2]
        assert first.startswith("b is the same as a") and "kept the host busy" in second
    page = (tmp_path / "report.html").read_text()
    assert page.index("b is the same as a") < page.index("kept the host busy") < page.index("<table")
    assert "kept the host busy" in (tmp_path / "comparison.md").read_text().splitlines()[2]
    assert "- Warning: busy_host" in (tmp_path / "comparison.md").read_text()


@pytest.mark.parametrize(
    "candidate, sentence",
    [
        (launches(1.0), "b is the same as a within 0.6% in every gated figure."),
        (
            launches(1.08),
            "b is slower than a, with decode_latency 8.0% higher (95% interval 7.4% to 8.6%), "
            "which is beyond the tolerance of 5%.",
        ),
        (
            launches(1.03),
            "b is slower than a, with decode_latency 3.0% higher (95% interval 2.4% to 3.6%), "
            "which is within the tolerance of 5%.",
        ),
        (
            launches(0.92),
            "b is faster than a, with decode_latency 8.0% lower (95% interval 7.5% to 8.5%), and no figure is worse.",
        ),
        (
            launches(1.0, [0.85, 1.3, 0.9, 1.22]),
            "Whether b is slower than a is not known yet, but there is no slowdown over 48%; "
            "the noise is too large to say how many more launches would settle it.",
        ),
        (
            launches(1.0, NOISY),
            "Whether b is slower than a is not known yet, but there is no slowdown over 14%; "
            "about 9 more launches of each case would settle it.",
        ),
    ],
)
def test_a_comparison_says_its_verdict_and_what_it_ruled_out(tmp_path, candidate, sentence):
    stored_rounds(tmp_path, {"a": BASE, "b": candidate})
    assert gate_answer(llm_bench.compare(tmp_path, by="side", metrics=["decode_latency"])) == [sentence]


def test_an_interval_that_allows_half_the_throughput_is_not_told_as_a_bound(tmp_path):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(1.0, [0.3, 3.0, 0.4, 2.5])})
    comparison = llm_bench.compare(tmp_path, by="side", metrics=["output_throughput"])
    (sentence,), (row,) = gate_answer(comparison), comparison.table.itertuples()
    assert row.ci_low < 0.5 and row.reason.startswith("the noise hides the answer")
    assert sentence.startswith("Whether b is slower than a is not known yet; ")


def test_a_slowdown_that_may_be_within_the_tolerance_is_still_called_one(tmp_path):
    stored_rounds(tmp_path, {"a": BASE, "b": launches(1.06, [1.0, 1.015, 0.985, 1.0])})
    (sentence,) = gate_answer(llm_bench.compare(tmp_path, by="side", metrics=["decode_latency"]))
    assert sentence.startswith("b is slower than a") and "beyond the tolerance of 5% is not known yet" in sentence
