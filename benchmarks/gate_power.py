"""How often the gate raises a false alarm, and how often it catches a slowdown, by seeded simulation."""

from __future__ import annotations

from collections import Counter

import numpy as np

from llm_bench.analysis import stats

FIGURES, TOLERANCE = 12, 0.05


def outcomes(noise: float, slowdown: float, launches: int, paired: bool, gates: int) -> dict[str, float]:
    """The share of gates with each verdict. A gate has 12 independent figures, and only the first is slowed."""
    rng, verdicts = np.random.default_rng(0), Counter[str]()
    for _ in range(gates):
        base, candidate = rng.lognormal(0, noise, (2, FIGURES, launches))
        candidate[0] *= slowdown
        found = {
            stats.verdict(stats.ratio(a, b, paired), False, TOLERANCE, FIGURES)
            for a, b in zip(base, candidate, strict=True)
        }
        verdicts["regression" if "regression" in found else "pass" if found == {"pass"} else "inconclusive"] += 1
    return {verdict: verdicts[verdict] / gates for verdict in ("pass", "inconclusive", "regression")}


def launches_needed(noise: float, slowdown: float, wanted: str) -> int:
    launches = 3
    while outcomes(noise, slowdown, launches, True, 400)[wanted] < 0.95:
        launches = max(launches + 1, round(launches * 1.2))
    return launches


def main() -> None:
    print("noise  false alarms at 5 launches (unpaired, paired)  caught (unpaired, paired)  launches to catch, to pass")
    for noise in (0.01, 0.02, 0.05, 0.1, 0.2):
        alarms = [outcomes(noise, 1.0, 5, paired, 10_000)["regression"] for paired in (False, True)]
        caught = [outcomes(noise, 1.1, 5, paired, 2000)["regression"] for paired in (False, True)]
        needed = launches_needed(noise, 1.1, "regression"), launches_needed(noise, 1.0, "pass")
        print(
            f"{noise:5.0%}  {alarms[0]:.2%} {alarms[1]:.2%}  {caught[0]:.1%} {caught[1]:.1%}  {needed[0]} {needed[1]}"
        )


if __name__ == "__main__":
    main()
