"""How close `llm-bench tune` comes to the known best setting of a made-up engine, against a random search.

It runs the search's own choices, with no processes. Each launch gives the engine's true throughput, with noise. The
winner is the setting that measured best, and it is judged by its true value.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable
from typing import NamedTuple

from llm_bench.config.space import Between, OneOf, Setting, Space
from llm_bench.workflows.tune.search import Tried, all_values, next_setting

_NEAR_ENOUGH = 0.95


class Launch(NamedTuple):
    throughput: float
    latency_s: float


class Engine(NamedTuple):
    name: str
    space: Space
    launch: Callable[[Setting], Launch | None]  # None if it runs out of memory
    limit_s: float | None = None

    def true_value(self, setting: Setting) -> float:
        launch = self.launch(setting)
        return launch.throughput if launch and launch.latency_s <= (self.limit_s or math.inf) else 0.0

    def settings(self) -> list[Setting]:
        every = itertools.product(*map(all_values, self.space.values()))
        return [dict(zip(self.space, values, strict=True)) for values in every]


def _peak(value: str, best: float, width: float) -> float:
    return 1 / (1 + (math.log2(float(value) / best) / width) ** 2)


def _peaked(setting: Setting) -> Launch | None:
    """Each key has a best value, and the best number of tokens grows with the sequences."""
    seqs = int(setting["seqs"])
    if seqs * int(setting["tokens"]) > 3_000_000:
        return None
    mode = {"offline": 0.93, "online": 1.0, "server": 0.85}[setting["mode"]]
    return Launch(1000 * mode * _peak(setting["seqs"], 160, 1.5) * _peak(setting["tokens"], 20 * seqs, 3), 0.0)


def _scheduler(setting: Setting) -> Launch | None:
    """Larger batches are faster for all and slower for each, until the cache overflows."""
    seqs, tokens, block = (int(setting[key]) for key in ("seqs", "tokens", "block"))
    if tokens > 8192 and seqs > 128:
        return None
    step_s = 0.008 + 0.00008 * seqs + (0.002 if setting["overlap"] == "false" else 0)
    prefill = tokens / (tokens + 300)
    preempted = min(1.0, (320 / seqs) ** 1.5)
    return Launch(seqs / step_s * prefill * preempted * _peak(str(block), 32, 6), step_s + tokens * 1e-6)


def _listed(*values: object) -> OneOf:
    return OneOf.of([str(value) for value in values])


_TOKENS = _listed(256, 512, 1024, 2048, 4096, 8192, 16384)
_OF_SCHEDULER: Space = {
    "seqs": Between(8, 1024, step=1, is_log=True),
    "tokens": _TOKENS,
    "block": _listed(8, 16, 32, 64, 128),
    "overlap": _listed("true", "false"),
}
ENGINES = [
    Engine(
        "a peak",
        {
            "seqs": Between(8, 512, step=1, is_log=False),
            "tokens": _TOKENS,
            "mode": _listed("offline", "online", "server"),
        },
        _peaked,
    ),
    Engine("a scheduler", _OF_SCHEDULER, _scheduler),
    Engine("a scheduler with a limit", _OF_SCHEDULER, _scheduler, limit_s=0.02),
]


def winner(
    engine: Engine, launches: int, noise: float, seed: int, choose: Callable[[list[Tried]], Setting | None]
) -> float:
    """The true value of the setting that measured best. The first launch goes to the starting settings."""
    chance, history = random.Random(seed), list[Tried]()
    while len(history) < launches - 1 and (setting := choose(history)):
        if launch := engine.launch(setting):
            throughput = launch.throughput * chance.lognormvariate(0, noise)
            excess = (math.log(launch.latency_s / engine.limit_s),) if engine.limit_s else ()
            history.append(Tried(setting, math.log(throughput), excess))
        else:
            history.append(Tried(setting))
    within = [each for each in history if each.score is not None and max(each.excess, default=0) <= 0]
    return engine.true_value(max(within, key=lambda each: each.score or 0).setting) if within else 0.0


def _next_of(drawn: list[Setting], history: list[Tried]) -> Setting:
    return drawn[len(history)]


def shares_of_best(engine: Engine, launches: int, noise: float, seeds: range) -> dict[str, list[float]]:
    settings = engine.settings()
    best = max(map(engine.true_value, settings))
    shares: dict[str, list[float]] = {"tune": [], "random": []}
    for seed in seeds:
        drawn = random.Random(seed).sample(settings, launches)
        searches: dict[str, Callable[[list[Tried]], Setting | None]] = {
            "tune": functools.partial(next_setting, engine.space, seed=seed),
            "random": functools.partial(_next_of, drawn),
        }
        for name, choose in searches.items():
            shares[name].append(winner(engine, launches, noise, seed, choose) / best)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=30)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--noise", type=float, default=0.02, help="of one launch, as a share")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    for engine in ENGINES:
        print(f"{engine.name}, {len(engine.settings()):,} settings")
        for name, shares in shares_of_best(engine, args.launches, args.noise, seeds).items():
            near = sum(share >= _NEAR_ENOUGH for share in shares)
            of_best = f"median {statistics.median(shares):.1%} of the best, worst {min(shares):.1%}"
            print(f"  {name:6} within 5% for {near} of {args.seeds} seeds; {of_best}", flush=True)


if __name__ == "__main__":
    main()
