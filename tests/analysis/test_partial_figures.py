"""A figure from a part of the work never stands in for the whole."""

import itertools
import math

import pytest

import llm_bench
from llm_bench.analysis.comparison.contrasts import Contrasts
from llm_bench.analysis.comparison.verdict import FailedWork
from llm_bench.analysis.results.overview import Column, Overview
from llm_bench.analysis.results.work import Work
from llm_bench.cli import execute
from llm_bench.records import Point
from tests.helpers import DATA, edit_info, figure, found, in_process, planted, printed, rows
from tests.virtual import VirtualEngine

SERVE = "scenario=serve", "scenario.num_requests=20", "scenario.warmup=0", "scenario.max_failure_rate=1"


class Failing(VirtualEngine):
    def __init__(self, every, **options):
        super().__init__(**options)
        self.fails = itertools.cycle([False] * (every - 1) + [True]) if every else itertools.repeat(False)

    def end(self, reply, status="ok"):
        super().end(reply, "error" if next(self.fails) else status)


class Terse(Failing):
    def submit(self, id, job):
        super().submit(id, type(job)(job.prompt, job.output_len // 2))


def side(folder, every, *keys, **options):
    for repeat in range(2):
        in_process(folder, *SERVE, *keys, f"repeat={repeat}", backend=Failing(every, **options))
    return folder


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sides")
    return {
        "sound": side(folder / "sound", every=0),
        "half": side(folder / "half", every=2, tpot_s=0.002),  # whose survivors are fast
        "all": side(folder / "all", every=1),
        "all again": side(folder / "all again", every=1),
    }


@pytest.mark.parametrize("flags", [[], ["--metric", "tpot"]])
def test_more_failures_are_a_regression_and_survivors_do_not_pass(sides, capsys, flags):
    assert execute(["compare", str(sides["sound"]), str(sides["half"]), *flags]) == 1
    assert capsys.readouterr().out.startswith("The candidate fails more requests than the base: 50% against 0.0%")
    table = llm_bench.compare(sides["sound"], sides["half"]).table.set_index("metric")
    assert table.loc["requests_failed", ["base", "candidate"]].tolist() == [0, 0.5]
    assert table["verdict"]["tpot"] == "inconclusive"


def test_the_survivors_of_the_base_prove_no_regression(sides):
    table = llm_bench.compare(sides["half"], sides["sound"]).table.query("stat != 'max'").set_index("metric")
    assert table["verdict"][["requests_failed", "ttft", "tpot"]].tolist() == ["pass", "pass", "inconclusive"]


def test_two_sides_that_serve_nothing_do_not_pass(sides):
    assert llm_bench.compare(sides["all"], sides["all again"]).verdict == "inconclusive"


@pytest.mark.parametrize(
    "failed, verdict",
    [
        ([0, 0, 1], "pass"),
        ([1, 1, 0], "inconclusive"),
        ([3, 2, 2], "inconclusive"),
        ([0, 0, 60], "inconclusive"),
        ([9, 6, 7], "regression"),
    ],
)
def test_a_few_failures_or_one_burst_are_no_regression(failed, verdict):
    """Of 100 requests in each launch. Seven failures all fall on one side once in 130 times."""
    outcomes = FailedWork(Point(), [Work(100, 0)] * 3, [Work(100 - count, count) for count in failed])
    assert outcomes.verdict(chance=0.005) == verdict


def test_latencies_of_survivors_say_so(sides):
    results = llm_bench.read(sides["half"])
    assert rows(results.summary, "ttft", "p90")["note"].item() == "only of the requests that succeeded"
    assert "40 ms (successes only)" in printed(results)


@pytest.mark.slow
def test_shorter_replies_are_no_way_to_pass(tmp_path):
    side(tmp_path / "base", 0, "workload.ignore_eos=false")
    for repeat in range(2):
        in_process(tmp_path / "new", *SERVE, "workload.ignore_eos=false", f"repeat={repeat}", backend=Terse(0))
    (row,) = llm_bench.compare(tmp_path / "base", tmp_path / "new", metrics=["e2e_latency"]).table.itertuples()
    assert (row.verdict, row.reason) == ("inconclusive", "the candidate's replies are shorter: 16 tokens against 32")


def test_a_max_rate_that_only_some_launches_found_is_unknown(tmp_path):
    keys = "scenario=capacity", "scenario.slo.ttft=0.1", "scenario.rate=5", "workload.output_len=1"
    for repeat, ttft_s in enumerate([0.05, 0.15]):
        results = in_process(tmp_path, *keys, f"repeat={repeat}", backend=VirtualEngine(ttft_s, slots=1))
    (row,) = rows(results.summary, "max_rate").itertuples()
    assert math.isnan(row.value) and row.note.startswith("unknown in 1 of 2 launches; no rate met")
    assert "unknown in 1 of 2 launches" in printed(results)


@pytest.mark.parametrize("width, mark", [(160, "(2 of 3 launches)"), (90, "* 2 of 3 launches")])
def test_the_launches_that_survived_are_counted_and_get_no_ratio(tmp_path, template, monkeypatch, width, mark):
    monkeypatch.setattr("llm_bench.reporting.text._WIDTH", width)  # else the measured digits decide which form fits
    planted(tmp_path, template, {1: [1, 1.01, 1], 2: [0.5, 0.51, 0.5]})
    died = tmp_path / "runs/2-r2"
    edit_info(died, lambda info: info.update(status="failed", error="out of memory"))
    (died / "trials.csv").write_text("".join((died / "trials.csv").read_text().splitlines(keepends=True)[:2]))
    results = llm_bench.read(tmp_path)
    assert rows(results.summary, "ttft", "p50")["note"].tolist()[1] == "from 2 of 3 launches, since 1 failed"
    assert mark in printed(results) and "x0.5" not in printed(results)


def test_the_cold_pass_of_a_file_has_a_label_of_its_own(tmp_path, model):
    keys = "workload=file", f"workload.path={DATA / 'workloads/prompts.jsonl'}", "scenario.iterations=1"
    results = in_process(tmp_path, *keys, backend=VirtualEngine(model=str(model)))
    assert rows(results.summary, "cold_latency").empty and figure(results, "cold_latency", phase="made_up_prompts") > 0


def test_load_time_gets_no_ratio_and_no_verdict_after_a_cold_disk(tmp_path, template):
    planted(tmp_path, template, {1: [1, 1, 1], 2: [1, 1, 1]})
    edit_info(tmp_path / "runs/1-r0", lambda info: info.update(load_read_bytes=900 << 20))
    results = llm_bench.read(tmp_path)
    contrasts = Contrasts(Overview(results))
    contrast = contrasts.to_base(contrasts.overview.measured[1].rows[Point()], Column("load_time", "value"))
    assert contrast.why_not and not contrast.ratio and "900 MiB" in found(results, "cold_disk")["detail"].item()
    assert llm_bench.compare(tmp_path, by="backend.step_ms", metrics=["load_time"]).verdict == "inconclusive"


@pytest.mark.slow
def test_shorter_replies_raise_no_capacity_that_passes(tmp_path):
    keys = (
        "scenario=capacity",
        "scenario.arrival=constant",
        "scenario.slo.ttft=0.1",
        "scenario.duration_s=1",
        "scenario.num_requests=20",
    )
    keys += "workload.ignore_eos=false", "workload.output_len=4"
    for folder, kind in (("base", Failing), ("new", Terse)):
        for repeat in range(2):
            in_process(tmp_path / folder, *keys, f"repeat={repeat}", backend=kind(0, slots=1))
    (row,) = llm_bench.compare(tmp_path / "base", tmp_path / "new").table.itertuples()
    assert row.candidate > 1.2 * row.base and math.isnan(row.ratio)
    assert row.reason == "the candidate's replies are shorter: 2 tokens against 4"
