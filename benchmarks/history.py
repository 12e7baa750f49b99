"""How often `history` finds a step (target: 95%), how often a false one (5%), and its time for 1,000 nights (30 s)."""

from __future__ import annotations

import json
import shutil
from pathlib import Path

import numpy as np

from benchmarks.common import LLM_BENCH, ROOT, cost_of, scratch
from llm_bench.analysis.results.results import read
from llm_bench.store.layout import BASELINE
from llm_bench.workflows.history.change_points import ChangeKind, segment

_NIGHTS, _NOISE, _STEP = 60, 0.02, 0.05
_FIGURES = 12
_EXPERIMENTS, _LAUNCHES = 1000, 3


def _nights(rng: np.random.Generator, has_bad_night: bool) -> np.ndarray:
    values = rng.lognormal(0, _NOISE, _NIGHTS)
    if has_bad_night:
        values[rng.integers(_NIGHTS)] *= rng.uniform(1.05, 2)
    return values


def _starts(values: np.ndarray, *kinds: ChangeKind) -> list[int]:
    return [shift.places[0] for shift in segment(values.tolist(), _FIGURES).steps if shift.kind in kinds]


def drift_shares(rng: np.random.Generator, histories: int, nightly: float) -> tuple[float, float]:
    """Of histories that change by this share each night: those called a drift, and those in which a step is blamed."""
    every = [_nights(rng, has_bad_night=False) * (1 + nightly) ** np.arange(_NIGHTS) for _ in range(histories)]
    drifts, steps = (
        sum(bool(_starts(values, kind)) for values in every) for kind in (ChangeKind.DRIFT, ChangeKind.STEP)
    )
    return drifts / histories, steps / histories


def found_share(rng: np.random.Generator, histories: int, has_bad_night: bool = False) -> float:
    """The step is up or down, and has at least five nights on each side."""
    found = 0
    for _ in range(histories):
        values, place = _nights(rng, has_bad_night), int(rng.integers(5, _NIGHTS - 4))
        values[place:] *= 1 + rng.choice([-_STEP, _STEP])
        found += any(abs(start - place) <= 2 for start in _starts(values, ChangeKind.STEP))
    return found / histories


def false_alarm_share(rng: np.random.Generator, histories: int, has_bad_night: bool = False) -> float:
    def shows_any() -> bool:
        return any(
            _starts(_nights(rng, has_bad_night), ChangeKind.STEP, ChangeKind.DRIFT, ChangeKind.INTERMITTENT)
            for _ in range(_FIGURES)
        )

    return sum(shows_any() for _ in range(histories)) / histories


def _speed(folder: Path) -> None:
    config = "--config-dir", ROOT / "examples", "--config-name", "own_backend"
    cost_of(*LLM_BENCH, *config, "-m", f"repeat=range({_LAUNCHES})", f"output_dir={folder}/one")
    for night in range(_EXPERIMENTS):
        runs = shutil.copytree(folder / "one/runs", folder / f"nights/{night}/runs")
        for path in runs.glob("*/run.json"):
            info = json.loads(path.read_text())
            for key in ("started_at", "ended_at"):
                info[key] += night * 86_400
            path.write_text(json.dumps(info))
    command = *LLM_BENCH, "history", folder / "nights", "--output", folder
    print(f"{_EXPERIMENTS} experiments of {_LAUNCHES} launches, from the raw files: {cost_of(*command).wall_s:.1f} s")
    for experiment in (folder / "nights").iterdir():
        read(experiment).write()
    cost = cost_of(*command)
    assert len((folder / "history.csv").read_text().splitlines()) == 1 + _EXPERIMENTS * 6
    print(
        f"with their {BASELINE}: {cost.wall_s:.1f} s, a page of {(folder / 'history.html').stat().st_size / 1e6:.1f} MB"
    )


def main() -> None:
    for has_bad_night in (False, True):
        rng = np.random.default_rng(0)
        found, false = found_share(rng, 2000, has_bad_night), false_alarm_share(rng, 1000, has_bad_night)
        print(f"bad night {has_bad_night}: {found:.1%} of steps found, {false:.1%} of unchanged histories show any")
    for nightly in (0.005, 0.002):
        drifts, steps = drift_shares(np.random.default_rng(0), 1000, nightly)
        print(f"a drift of {nightly:.1%} a night: {drifts:.1%} called a drift, {steps:.1%} with a step")
    with scratch() as folder:
        _speed(folder)


if __name__ == "__main__":
    main()
