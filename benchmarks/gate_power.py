"""How often `gate` is wrong, and how long it takes, by seeded simulation of its own decisions on a noisy machine."""

from __future__ import annotations

import argparse
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from llm_bench.analysis.comparison.difference import ConfidenceLevel, Difference
from llm_bench.analysis.comparison.ratio import Estimate
from llm_bench.analysis.comparison.verdict import TAIL_TOLERANCE, Judgement, Verdict, judge
from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.results.cell import Cell
from llm_bench.analysis.results.launch import FigureKey, LaunchValue
from llm_bench.experiment.interleaving import Allowance, RoundTimer, turn_orders
from llm_bench.records import Point
from llm_bench.store.run_record import Interleaving
from llm_bench.workflows.gate.loop import Budget, settle

TOLERANCE = 0.05
# The seconds of the prefill and the decode at the one point of the config `cpu_gate`.
PHASES_S = {Point(batch_size=1): (0.10, 0.13)}
_METRICS = catalog.PREFILL_LATENCY, catalog.DECODE_LATENCY, catalog.OUTPUT_THROUGHPUT
_TAILS = catalog.TTFT, catalog.TPOT


@dataclass(frozen=True)
class Machine:
    """Spreads are standard deviations of the logarithm of a time. docs/gate.md says how they were measured."""

    trial_spread: float = 0.07  # from one trial to the next, with the heavy tails of Student's t for 4 degrees
    launch_spread: float = 0.013  # a constant offset for each start of an engine, also with heavy tails
    drift_spread: float = 0.12  # it wanders over about 10 s
    burst: float = 0.0  # the most by which other work slows a trial, in spells of 2 to 20 s
    tail_spread: float = 0.0  # of two p99s from launch to launch, if the scenario has any
    load_s: float = 45.0
    budget_s: float = 600.0


MACHINES = {
    "as measured": Machine(),
    "with a noisy neighbour": Machine(trial_spread=0.10, burst=1.0, budget_s=900.0),
    "starts that differ by 4%": Machine(launch_spread=0.04),
    "quick starts, so many looks": Machine(launch_spread=0.04, load_s=3.0, budget_s=300.0),
    "two tails that vary by 20%": Machine(tail_spread=0.2),
}


class SimulatedGate:
    """Two engines on a simulated machine and clock. The candidate takes `slowdown` times as long."""

    def __init__(self, machine: Machine, slowdown: float, seed: int, tail_slowdown: float = 1.0) -> None:
        self.machine, self.slowdown, self.rng = machine, slowdown, np.random.default_rng(seed)
        self.tail_slowdown = tail_slowdown  # of the first tail, on top of that
        self.time = self._drift = self._spell_end = 0.0
        self._spell = 1.0
        self.launches = 0
        self.followed: tuple[int, float] | None = None  # in a bisection, the only figure to judge, and its tolerance
        self._differences: list[Difference] = []
        self._values: dict[FigureKey, tuple[list[LaunchValue], list[LaunchValue]]] = defaultdict(lambda: ([], []))

    def _heavy_tailed(self, spread: float) -> float:
        return spread * self.rng.standard_t(4) / math.sqrt(2)

    def _work(self, seconds: float) -> float:
        """How long this much work takes now."""
        if self.time >= self._spell_end:
            self._spell_end = self.time + self.rng.uniform(2, 20)
            self._spell = 1 + self.machine.burst * self.rng.integers(3) / 2
        taken_s = seconds * self._spell * math.exp(self._drift + self._heavy_tailed(self.machine.trial_spread))
        kept = math.exp(-taken_s / 10)
        self._drift = kept * self._drift + math.sqrt(1 - kept**2) * self.rng.normal(0, self.machine.drift_spread)
        self.time += taken_s
        return taken_s

    def launch(self, allowance: Allowance) -> RoundTimer:
        timer = RoundTimer(allowance, load_s=sum(self._work(self.machine.load_s / 10) for _ in range(10)))
        factors = [math.exp(self._heavy_tailed(self.machine.launch_spread)) * each for each in (1, self.slowdown)]
        orders = turn_orders(2, seed=self.launches)
        for point, phases_s in PHASES_S.items():
            trials: tuple[list[list[float]], ...] = ([], [])
            while timer.allows_round(point, len(PHASES_S), len(trials[0]) < 3, self.time):
                for side in next(orders):
                    trials[side].append([self._work(seconds * factors[side]) for seconds in phases_s])
            for side in (0, 1):
                self._store(point, side, np.array(trials[side]))
            if self.machine.tail_spread:
                self._store_tails(point, factors)
        self.launches += 1
        self._differences = [Difference(Cell(key, old), Cell(key, new)) for key, (old, new) in self._values.items()]
        return timer

    def _store(self, point: Point, side: int, phases_s: np.ndarray) -> None:
        prefill, decode, whole = phases_s[:, 0], phases_s[:, 1], phases_s.sum(axis=1)
        figures = (prefill.mean(), prefill), (decode.mean(), decode), (1 / whole.mean(), 1 / whole)
        together = Interleaving(str(self.launches), 2)
        for metric, (value, rounds) in zip(_METRICS, figures, strict=True):
            each_round = dict(enumerate(rounds.tolist()))
            launch = LaunchValue(metric, value, repeat=self.launches, interleaving=together, rounds=each_round)
            self._values[FigureKey(point, metric.name, "value")][side].append(launch)

    def _store_tails(self, point: Point, factors: Sequence[float]) -> None:
        for metric, further in zip(_TAILS, (self.tail_slowdown, 1), strict=True):
            for side, factor in enumerate((factors[0], factors[1] * further)):
                value = factor * math.exp(self._heavy_tailed(self.machine.tail_spread))
                launch = LaunchValue(metric, value, repeat=self.launches)
                self._values[FigureKey(point, metric.name, "p99")][side].append(launch)

    def judge(self, level: ConfidenceLevel) -> Sequence[Judgement]:
        if self.followed:
            return [judge(self._differences[self.followed[0]], self.followed[1], 1, level)]
        main, tails = self._differences[: len(_METRICS)], self._differences[len(_METRICS) :]
        return [
            *(judge(each, TOLERANCE, len(main), level) for each in main),
            *(judge(each, TAIL_TOLERANCE, len(tails), level, is_tail=True) for each in tails),
        ]

    def estimates(self) -> Sequence[tuple[Point, Estimate]]:
        judged = [self._differences[self.followed[0]]] if self.followed else self._differences[: len(_METRICS)]
        return [(each.base.key.point, each.estimate) for each in judged if each.estimate]

    def run(self) -> Verdict:
        level = settle(self, Budget(self.machine.budget_s), lambda: self.time, began=0.0)
        return Verdict.worst([judgement.verdict for judgement in self.judge(level)])


def outcomes(
    machine: Machine, slowdown: float, gates: int, tail_slowdown: float = 1.0
) -> tuple[dict[Verdict, float], float]:
    """The share of gates with each verdict, and their median time."""
    runs = [SimulatedGate(machine, slowdown, seed, tail_slowdown) for seed in range(gates)]
    counts = Counter(gate.run() for gate in runs)
    return {verdict: counts[verdict] / gates for verdict in Verdict}, statistics.median(gate.time for gate in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gates", type=int, default=1000, help="for each line")
    parser.add_argument("--slowdown", type=float, nargs="+", default=[1.0, 1.1])
    args = parser.parse_args()
    for name, machine in MACHINES.items():
        changes = [(slowdown, 1.0) for slowdown in args.slowdown] + [(1.0, 2.0), (1.0, 4.0)] * bool(machine.tail_spread)
        for slowdown, of_tail in changes:
            shares, seconds = outcomes(machine, slowdown, args.gates, of_tail)
            listed = ", ".join(f"{verdict} {share:.1%}" for verdict, share in shares.items())
            change = f"x{slowdown}" if of_tail == 1 else f"one tail x{of_tail}"
            print(f"{name}, {change}: {listed}; median {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
