"""The gate: its statistics, its verdicts and its files."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import llm_bench
from llm_bench.analysis.comparison.ratio import ratio_of
from llm_bench.analysis.comparison.verdict import Rule
from llm_bench.cli import execute
from tests.helpers import edit_info, planted

STEADY = [1.0, 1.01, 0.99, 1.005, 0.995]


def sides(tmp_path, template, factor, base=STEADY):
    return planted(tmp_path / "base", template, {1: base}), planted(
        tmp_path / "new", template, {1: [factor * x for x in reversed(base)]}
    )


@pytest.mark.parametrize("paired", [False, True])
def test_the_interval_is_that_of_scipys_t_test(paired):
    base, new = [1.0, 1.2, 0.9, 1.1], [1.3, 1.25, 1.1, 1.6]
    test = (
        scipy.stats.ttest_rel(np.log(new), np.log(base))
        if paired
        else scipy.stats.ttest_ind(np.log(new), np.log(base), equal_var=False)
    )
    assert ratio_of(base, new, paired).interval() == pytest.approx(np.exp(test.confidence_interval()))


def share_of_regressions(noise, slowdown, paired, comparisons):
    """Each comparison has 5 launches a side and 12 independent figures, of which only the first is slowed."""
    rng, rule, regressions = np.random.default_rng(0), Rule(False, 0.05, tests=12), 0
    for _ in range(comparisons):
        base, candidate = rng.lognormal(0, noise, (2, 12, 5))
        candidate[0] *= slowdown
        verdicts = [rule.verdict(ratio_of(a, b, paired)) for a, b in zip(base, candidate, strict=True)]
        regressions += "regression" in verdicts
    return regressions / comparisons


@pytest.mark.parametrize("paired", [False, True])
def test_false_alarms_are_rare_and_a_slowdown_is_caught(paired):
    assert share_of_regressions(0.2, 1.0, paired, comparisons=4000) <= 0.01
    assert share_of_regressions(0.01, 1.1, paired, comparisons=200) >= 0.95


@pytest.mark.parametrize(
    "factor, status, verdict", [(1.0, 0, "pass"), (0.7, 0, "pass"), (1.3, 1, "regression"), (1.05, 3, "inconclusive")]
)
def test_verdicts_in_both_directions_and_in_every_file(tmp_path, template, factor, status, verdict):
    base, new = sides(tmp_path, template, factor)
    assert execute(["compare", str(base), str(new)]) == status
    table = pd.read_csv(new / "comparison.csv").set_index("metric")
    assert set(table["verdict"]) == {verdict}
    assert table["ratio"][["decode_latency", "output_throughput"]].tolist() == pytest.approx(
        [factor, 1 / factor], rel=1e-3
    )
    assert (new / "comparison.md").read_text().startswith(f"### llm-bench: {verdict}")
    suite = ElementTree.parse(new / "comparison.xml").getroot()
    assert [len(suite.findall(f".//{tag}")) for tag in ("testcase", "failure", "error")] == [
        3,
        3 * (status == 1),
        3 * (status == 3),
    ]


def test_noise_is_inconclusive_until_the_launches_that_it_asks_for(tmp_path, template):
    noisy = [1.0, 1.1, 0.9]
    (more,) = llm_bench.compare(*sides(tmp_path, template, 1.0, noisy), metrics=["decode_latency"]).table[
        "more_launches"
    ]
    # With 10% noise, 2 * 0.1 * sqrt(2 / n) falls below 5% at about 34 launches.
    assert 28 < more < 36


def test_one_launch_a_side_is_never_a_verdict(tmp_path, template):
    assert llm_bench.compare(*sides(tmp_path, template, 3.0, [1.0])).verdict == "inconclusive"


def test_compare_says_when_each_side_was_measured_and_refuses_one_folder_on_both(tmp_path, template, capsys):
    base, new = sides(tmp_path, template, 1.0)
    for run in base.glob("runs/*"):
        edit_info(run, lambda info: info.update(started_at=86_400))
    execute(["compare", str(base), str(new)])
    assert "Measured: the base 1970-01-02 00:00:00 UTC, and the candidate 20" in capsys.readouterr().out
    (tmp_path / "link").symlink_to(base)
    assert execute(["compare", str(base), str(tmp_path / "link")]) == 2


def test_pairing_sees_through_drift(tmp_path, template):
    drift = [1.0, 1.4, 0.8, 1.9, 1.2]
    planted(tmp_path, template, {5: drift, 6: [1.2 * x * y for x, y in zip(drift, STEADY, strict=True)]})
    comparison = llm_bench.compare(tmp_path, by="backend.step_ms")
    assert comparison.verdict == "regression" and comparison.table["paired"].all()
    assert llm_bench.compare(tmp_path, by="backend.step_ms", baseline="6").verdict == "pass"


def test_each_metric_has_its_own_tolerance(tmp_path, template):
    base, new = sides(tmp_path, template, 1.2)
    execute(["compare", str(base), str(new), "--metric", "ttft:p90", "--metric", "tpot", "--tolerance", "ttft=30%"])
    assert pd.read_csv(new / "comparison.csv")[["stat", "verdict"]].values.tolist() == [
        ["p90", "pass"],
        ["p50", "regression"],
    ]
    for flags in (["--metric", "speed"], ["--tolerance", "5"], ["--tolerance", "much"], ["--by", "x"]):
        assert execute(["compare", str(base), str(new), *flags]) == 2


def break_run(run, how):
    if how == "failed":
        edit_info(run, lambda info: info.update(status="failed", error="boom"))
    elif how == "killed":
        edit_info(run, lambda info: info.update(status="running"))
    elif how == "unreadable":
        (run / "run.json").write_text("{")
    elif how == "invalid":
        with (run / "findings.csv").open("a") as file:
            file.write(",unplanned_cache_hits,error,too fast\n")
    elif how == "extra case":
        edit_info(run, lambda info: info.update(variant_id="other", case_id="other"))


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("how", ["failed", "killed", "unreadable", "invalid", "extra case"])
def test_what_is_missing_failed_or_invalid_never_passes(tmp_path, template, how, side):
    folders = sides(tmp_path, template, 1.0)
    break_run(folders[side] / "runs" / "1-r2", how)
    assert llm_bench.compare(*folders).verdict == "inconclusive"


@pytest.mark.parametrize(
    "change, column, words, verdict",
    [
        (lambda info: info["hardware"].update(cpu="Other CPU"), "reason", "Other CPU", "inconclusive"),
        (lambda info: info["versions"].update(vllm="0.99"), "differences", "against 0.99", "pass"),
        (
            lambda info: (
                info["case"].update({"workload.input_len": 9}),
                info["config"]["workload"].update(input_len=9),
                info.update(case_id="x"),
            ),
            "reason",
            "input_len: 128 against 9",
            "inconclusive",
        ),
        (
            lambda info: (info["case"].update({"backend.no_weights": True}), info.update(case_id="x")),
            "reason",
            "no_weights",
            "inconclusive",
        ),
        (lambda info: info.update(simulated=True), "reason", "simulated", "inconclusive"),
    ],
)
def test_differences_are_named(tmp_path, template, change, column, words, verdict):
    base, new = sides(tmp_path, template, 1.0)
    for run in new.glob("runs/*"):
        edit_info(run, change)
    comparison = llm_bench.compare(base, new)
    assert comparison.verdict == verdict and words in comparison.table[column][0]
