"""How often `bisect` finds a step, and how often it names a wrong value, on gate_power's simulated machines."""

from __future__ import annotations

import argparse
import statistics
from collections import Counter

import numpy as np

from benchmarks.gate_power import MACHINES, TOLERANCE, Machine, SimulatedGate
from llm_bench.analysis.comparison.verdict import Verdict
from llm_bench.workflows.gate.bisect.search import Search, surest_loss
from llm_bench.workflows.gate.bisect.state import GateResult, Purpose
from llm_bench.workflows.gate.loop import Budget, settle

OUTCOMES = ("found", "range", "no search", "wrong range", "wrong value")


class SimulatedValues:
    """From `culprit` on, each takes `slowdown` times as long."""

    def __init__(self, machine: Machine, count: int, slowdown: float, seed: int) -> None:
        self._machine, self._slowdown, self._rng = machine, slowdown, np.random.default_rng(seed)
        self.culprit = int(self._rng.integers(1, count))
        self.time = 0.0
        self._followed: int | None = None

    def gate(self, purpose: Purpose, base: int, candidate: int, tolerance: float | None) -> GateResult:
        slowdown = self._slowdown if base < self.culprit <= candidate else 1.0
        gate = SimulatedGate(self._machine, slowdown, int(self._rng.integers(1 << 32)))
        gate.followed = None if self._followed is None else (self._followed, tolerance or TOLERANCE)
        judgements = gate.judge(settle(gate, Budget(self._machine.budget_s), lambda: gate.time, began=0.0))
        self.time += gate.time
        verdict = Verdict.worst([each.verdict for each in judgements])
        if purpose != Purpose.ENDS:
            return GateResult(purpose, base, candidate, verdict, judgements[0].loss)
        if (surest := surest_loss(judgements, TOLERANCE)) is None:
            return GateResult(purpose, base, candidate, verdict)
        self._followed = next(place for place, each in enumerate(judgements) if each is surest)
        return GateResult(purpose, base, candidate, verdict, surest.loss, differs=True)


def outcomes(machine: Machine, slowdown: float, searches: int, count: int = 64) -> tuple[dict[str, float], float]:
    """The share of searches with each outcome, and their median time."""
    found: Counter[str] = Counter()
    times = []
    for seed in range(searches):
        values = SimulatedValues(machine, count, slowdown, seed)
        (search := Search(count, values.gate)).run()
        is_right = slowdown > 1 and values.culprit in search.suspects
        if search.first_bad is not None:
            found["found" if is_right else "wrong value"] += 1
        else:
            found["range" if is_right else "wrong range" if search.suspects else "no search"] += 1
        times.append(values.time)
    return {name: found[name] / searches for name in OUTCOMES}, statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=500, help="for each line")
    parser.add_argument("--slowdown", type=float, nargs="+", default=[1.1, 1.0])
    parser.add_argument("--machine", choices=MACHINES, nargs="+", default=list(MACHINES)[:3])
    args = parser.parse_args()
    for name in args.machine:
        for slowdown in args.slowdown:
            shares, seconds = outcomes(MACHINES[name], slowdown, args.searches)
            listed = ", ".join(f"{outcome} {share:.1%}" for outcome, share in shares.items())
            print(f"{name}, x{slowdown}: {listed}; median {seconds / 60:.0f} min", flush=True)


if __name__ == "__main__":
    main()
