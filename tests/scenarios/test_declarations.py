"""A scenario names its own metrics."""

from dataclasses import dataclass

import pytest

import llm_bench
from llm_bench.records import Better, Metric
from llm_bench.scenarios.base import Scenario, batch_of
from tests.helpers import error_of, in_process, printed
from tests.virtual import VirtualEngine

QUALITY = Metric("quality", "points", Better.HIGHER, "How good the replies are.")


@dataclass
class Graded(Scenario):
    own_metrics = (QUALITY,)
    headline_metrics = ("quality", "ttft:p90")
    gated_metrics = ("quality",)

    def measure(self, bench):
        with bench.checked_trial(batch_of(bench, bench.workload.points()[0], 2), {}) as trial:
            trial.facts.append(QUALITY.fact(7))


class Misspelt(Graded):
    gated_metrics = ("qualty",)


class WrongStatistic(Graded):
    gated_metrics = ("quality:p99",)


class NoTuple(Graded):
    gated_metrics = "quality"


class WrongDirection(Graded):
    own_metrics = (Metric("quality", "points", "UP", ""),)


def run(folder, scenario):
    folder.mkdir(exist_ok=True)
    (folder / "mine.yaml").write_text(f"scenario:\n  _target_: {__name__}.{scenario}\n")
    return in_process(folder / "out", config=folder / "mine.yaml", backend=VirtualEngine())


def test_the_console_and_the_gate_follow_what_a_users_scenario_declares(tmp_path):
    results = run(tmp_path, "Graded")
    assert printed(results).startswith("quality is 7 points.\n\nquality   ttft p90\n7 points  40 ms\n")
    table = llm_bench.compare(results.output_dir, run(tmp_path / "again", "Graded").output_dir).table
    assert table[["metric", "better"]].values.tolist() == [["quality", "higher"]]


@pytest.mark.parametrize(
    "scenario, words",
    [
        ("Misspelt", "unknown metric qualty"),
        ("WrongStatistic", "only value"),
        ("NoTuple", "needs tuples"),
        ("WrongDirection", "'UP'"),
    ],
)
def test_a_metric_that_does_not_exist_is_refused_before_the_engine_loads(tmp_path, scenario, words):
    results = run(tmp_path, scenario)
    assert words in error_of(results) and results.summary.empty
