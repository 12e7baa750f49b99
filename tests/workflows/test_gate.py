"""`llm-bench gate`: its decisions on simulated noise, and the command on real processes."""

import json

import numpy as np
import pandas as pd
import pytest

import llm_bench
from benchmarks.gate_power import MACHINES, Machine, SimulatedGate, outcomes
from llm_bench.analysis.comparison.ratio import Estimate, paired_ratio
from llm_bench.cli import execute
from llm_bench.experiment.interleaving import Allowance, RoundTimer
from llm_bench.records import Point
from llm_bench.store.manifest import Criteria
from llm_bench.workflows.gate.loop import Budget, Cost, plan_next, settle
from llm_bench.workflows.gate.run import compose_gate
from tests.helpers import ROOT, cli, own

SMALL, LARGE = Point(batch_size=1), Point(batch_size=8)
QUICK = "scenario.batch_size=1", "scenario.warmup=1", "workload.output_len=4"


def rounds_at(timer, point, time, wanted):
    """Rounds of 1 s, from `time` on."""
    count = 0
    while timer.allows_round(point, 2, count < wanted, time + count):
        count += 1
    return count


@pytest.mark.parametrize(
    "allowance, counts",
    [
        (Allowance(), [3, 3]),
        (Allowance(20), [10, 10]),
        (Allowance(20, {SMALL: 0.25, LARGE: 0.75}), [5, 15]),
        (Allowance(20, deadline=12), [6, 6]),
        (Allowance(20, deadline=1), [3, 3]),
        (Allowance(seconds=None), [35, 35]),
    ],
)
def test_rounds_are_added_within_the_allowance_and_never_taken_away(allowance, counts):
    timer = RoundTimer(allowance, load_s=100)
    first = rounds_at(timer, SMALL, 0, wanted=3)
    assert [first, rounds_at(timer, LARGE, first, wanted=3)] == counts
    assert (timer.wanted_s, timer.total_s, timer.round_s) == (6, sum(counts), {SMALL: 1, LARGE: 1})


def planned_s(round_spread, launch_spread):
    """After four launches that took 10 s to load, with rounds of 1 s."""
    logs = [offset + round_spread * np.resize([1, -1], 400) for offset in launch_spread * np.array([1, -1, 1, -1])]
    ratio = paired_ratio([each.mean() for each in logs])
    costs = [Cost(10, 3, {SMALL: 1.0})] * 4
    return plan_next(costs, [(SMALL, Estimate(ratio, ratio, True, logs))], left_s=3000, launch_limit=None).rounds_s


def test_noisy_rounds_get_more_rounds_and_noisy_starts_get_more_launches():
    assert planned_s(round_spread=0.2, launch_spread=0) > 50
    assert planned_s(round_spread=0.2, launch_spread=0.2) < 6


def test_a_gate_stays_within_its_budget_and_stops_early_when_the_answer_is_plain():
    unclear, plain = SimulatedGate(Machine(launch_spread=0.2), 1.0, seed=0), SimulatedGate(Machine(), 3.0, seed=0)
    assert (unclear.run(), plain.run()) == ("inconclusive", "regression")
    assert 500 < unclear.time <= 600 and plain.launches <= 4


def test_a_plain_difference_does_not_spend_a_large_budget_on_a_few_launches():
    tenfold = SimulatedGate(Machine(load_s=10), 10.0, seed=0)
    settle(tenfold, Budget(600, launches=4), lambda: tenfold.time, began=0.0)
    assert tenfold.time < 150


def test_a_gate_goes_on_while_a_tail_seems_worse_and_no_longer_for_one_that_is_only_noisy():
    def gates(tail_spread, tail_slowdown):
        machine = Machine(trial_spread=0.01, launch_spread=0.001, drift_spread=0, load_s=10, tail_spread=tail_spread)
        own = [SimulatedGate(machine, 1.0, seed, tail_slowdown) for seed in range(10)]
        return {gate.run() for gate in own}, np.median([gate.launches for gate in own])

    (_, without), (noisy, with_noisy), (worse, with_worse) = gates(0, 1), gates(0.2, 1), gates(0.2, 2)
    assert (noisy, worse) == ({"pass"}, {"regression"}) and with_noisy <= without + 1 < with_worse


@pytest.mark.parametrize(
    "keys, tolerance, precision", [([], 0.05, 0.0125), ([], 0.4, 0.05), (["scenario.precision=0.1"], 0.05, 0.1)]
)
def test_a_gate_searches_for_a_capacity_as_finely_as_its_tolerance_needs(keys, tolerance, precision):
    keys = "scenario=capacity", "scenario.slo.ttft=1", *keys
    gate = compose_gate("backend.engine_args.seed=0,1", "default", None, keys, Criteria(tolerance), 600)
    assert {launch.config["scenario"]["precision"] for launch in gate.sweep.launches} == {precision}


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.parametrize("machine", ["with a noisy neighbour", "starts that differ by 4%"])
def test_under_one_gate_in_a_hundred_is_wrong(machine):
    assert outcomes(MACHINES[machine], 1.0, gates=300)[0]["regression"] <= 0.01
    assert outcomes(MACHINES[machine], 1.1, gates=300)[0]["pass"] <= 0.01


@pytest.mark.parametrize(
    "args, words",
    [
        (["backend.step_ms"], "KEY=BASE,CANDIDATE"),
        (["backend.step_ms=5"], "needs two values"),
        (["backend.step_ms=5,5"], "needs two values"),
        (["backend.step_ms=8,6,4"], "takes two values of backend.step_ms, and got 3"),
        (["backend.step_ms=5,6", "--across", "hardwear"], "takes hardware or model"),
        (["backend.step_ms=5,6", "backend.step_ms=7"], "given twice"),
        (["backend.step_ms=5,6", "--metric", "speed"], "speed is not a metric"),
        (["backend.step_ms=5,6", "--budget-s", "0"], "positive number of seconds"),
        (["backend.step_ms=5,6", "--tolerance", "5"], "below 100%"),
        (["backend.step_ms=5,6", "resume=true"], "always measures afresh"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(tmp_path, capsys, args, words):
    assert execute(["gate", *args, *map(str, own()), f"output_dir={tmp_path}/out"]) == 2
    assert words in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_a_regression_fails_and_every_file_and_later_command_says_the_same(tmp_path):
    engine = own("tests.stand_ins.SlowToStart")
    done = cli("gate", "backend.step_ms=10,20", *engine, *QUICK, "--budget-s", 120, f"output_dir={tmp_path}")
    answer = done.stdout.splitlines()[0]
    assert done.returncode == 1 and answer.startswith("step_ms=20 is slower than step_ms=10, with ")
    assert "\nstep_ms=20 against step_ms=10, at " in done.stdout
    table = pd.read_csv(tmp_path / "comparison.csv")
    assert (table["rounds"] > 5 * table["base_runs"]).all()  # more than the config's five
    assert answer in (tmp_path / "report.html").read_text() and (tmp_path / "comparison.xml").exists()
    assert 0 < json.loads((tmp_path / "experiment.json").read_text())["gate"]["tail"] < 0.025
    assert cli("report", tmp_path).stdout.splitlines()[0] == answer
    assert cli("compare", tmp_path, "--by", "backend.step_ms").returncode == 1
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "comparison.csv"), table)


def gate(folder, sides, *overrides, **options):
    keys = [*QUICK, *overrides]
    return llm_bench.gate(
        sides, "own_backend", keys, config_dir=ROOT / "examples", output_dir=folder, quiet=True, **options
    )


@pytest.mark.slow
@pytest.mark.extended
def test_a_gate_measures_afresh_and_the_repeats_given_are_its_limit(tmp_path):
    assert gate(tmp_path, "backend.step_ms=20,10", budget_s=60).verdict == "pass"
    earlier = len(list(tmp_path.glob("runs/*")))
    comparison = gate(tmp_path, "backend.step_ms=20,10", "repeat=0")
    assert (comparison.verdict, set(comparison.table["base_runs"])) == ("inconclusive", {1})
    assert len(list(tmp_path.glob("attempts/*"))) == earlier >= 6
    assert "a gate of about 5 launches a side (--budget-s " in (tmp_path / "comparison.md").read_text()
    with pytest.raises(llm_bench.UsageError, match="unsupported"):
        gate(tmp_path, "backend.step_ms=20,10", "workload.n=2", "workload.temperature=1")
    assert not list(tmp_path.glob("comparison.*"))


@pytest.mark.slow
def test_a_side_that_cannot_start_ends_the_gate_at_once(tmp_path):
    comparison = gate(tmp_path, "backend.trouble=none,bad_load", "backend._target_=tests.stand_ins.Troubled")
    assert comparison.verdict == "inconclusive" and "no kernel image" in comparison.table["reason"][0]
    assert len(list(tmp_path.glob("runs/*"))) == 2
