"""Chooses the next setting of a search, with Optuna's Gaussian process.

It knows nothing of engines or files, so benchmarks/tuning.py can run the same choices on made-up engines. It keeps no
state either: a choice follows from the settings that have been tried, which is how a search resumes.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import random
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from llm_bench.config.space import Between, Dimension, OneOf, Setting, Space
from llm_bench.errors import UsageError
from llm_bench.host import machine

_SPREAD_OUT = 8  # the first settings, which cover the space evenly
_MOST_LISTED = 10_000  # settings, in a space that is gone through whole to find one that is left
_POLISH_FROM = 18  # settings, after which at least every other one is a step from the best
_STEP, _NEAR, _FAR = 0.04, 0.15, 0.35  # of a key's range
_WEIGHT_OF_A_RANGE = 3  # its steps are shorter than a list's, and would otherwise always come last
_TRIES = 100


class Tried(NamedTuple):
    setting: Setting
    score: float | None = None  # the logarithm of its figure, negated if lower is better. None if it failed.
    excess: tuple[float, ...] = ()  # for each limit, by how much it is broken. It is negative if it is kept.
    is_pending: bool = False


def require_optuna() -> None:
    if not (machine.version("optuna") and machine.version("torch")):
        raise UsageError("tune needs Optuna and torch. Run: pip install 'llm-bench[tune]'")


def next_setting(space: Space, history: Sequence[Tried], seed: int, cheap: int = 0) -> Setting | None:
    """One that has not been tried. None if there is none. `cheap` counts the tries, if each costs next to nothing."""
    tried = [each.setting for each in history]
    chance = random.Random(f"{seed} {len(history)}")
    first = _cheaply(space, history, seed, chance, cheap) if cheap else _candidates(space, history, seed, chance)
    candidates = itertools.chain(first, _any_settings(space, chance))
    return next((setting for setting in candidates if setting not in tried), None)


def _candidates(space: Space, history: Sequence[Tried], seed: int, chance: random.Random) -> Iterator[Setting]:
    if len(history) < _SPREAD_OUT or all(each.score is None for each in history):
        yield _spread_out(space, len(history), seed)
        return
    promising = _promising(space, history, chance)
    if len(history) >= _POLISH_FROM:
        is_optunas_turn = len(history) % 2 == 1
        if is_optunas_turn:
            choice = next(promising)
            if _is_far(space, choice, _best(history)):  # a long shot waits until the steps have been tried
                promising = itertools.chain([choice], promising)
            else:
                yield choice
        yield from (
            each for each in _steps_from_the_best(space, history) if not _lies_among_failures(space, history, each)
        )
    yield from promising


def _cheaply(space: Space, history: Sequence[Tried], seed: int, chance: random.Random, tries: int) -> Iterator[Setting]:
    """Half cover the space, and the rest lie near the best. A Gaussian process would take longer than trying them."""
    if len(history) < tries / 2 or all(each.score is None for each in history):
        yield _spread_out(space, len(history), seed)
        return
    if len(history) % 3 == 0:
        yield from _steps_from_the_best(space, history)
    best = _best(history)
    for _ in range(_TRIES):
        yield {key: _near(space[key], best[key], chance) if chance.random() < 0.5 else best[key] for key in space}


def _is_far(space: Space, one: Setting, other: Setting) -> bool:
    """In the keys that are numbers. Another value of any other key is always one step away."""
    ordered = {key: dimension for key, dimension in space.items() if not _is_unordered(dimension)}
    return _distance(ordered, one, other) >= _FAR


def _best(history: Sequence[Tried]) -> Setting:
    """Within the limits, or else the nearest to them."""
    measured = [each for each in history if each.score is not None]
    return max(measured, key=lambda each: (-max((0.0, *each.excess)), each.score)).setting


def _steps_from_the_best(space: Space, history: Sequence[Tried]) -> list[Setting]:
    """Each changes one key a little, and the least explored come first. A model smooths over the last few percent."""
    best = _best(history)

    def unexplored(key: str, value: str) -> float:
        """How far the step is from the nearest setting that changed this key in the same way."""
        if isinstance(space[key], OneOf):
            alike, weight = [each.setting for each in history if each.setting[key] == value], 1
        else:
            change = float(value) - float(best[key])
            alike = [each.setting for each in history if (float(each.setting[key]) - float(best[key])) * change > 0]
            weight = _WEIGHT_OF_A_RANGE
        return weight * min((_distance(space, each, {**best, key: value}) for each in alike), default=math.inf)

    steps = [(key, value) for key in space for value in _next_to(space[key], best[key]) if value != best[key]]
    return [{**best, key: value} for key, value in sorted(steps, key=lambda step: -unexplored(*step))]


def _next_to(dimension: Dimension, value: str) -> Sequence[str]:
    if isinstance(dimension, Between):
        step = max(_STEP, 1 / dimension.size)
        return [_value_at(dimension, _share_of(dimension, value) + change) for change in (-step, step)]
    place = dimension.values.index(value)
    return dimension.values[max(0, place - 1) : place + 2] if dimension.is_ordered else dimension.values


def _spread_out(space: Space, place: int, seed: int) -> Setting:
    """Of a Latin hypercube, in which each key's values are evenly spread."""
    from scipy.stats import qmc

    design = qmc.LatinHypercube(len(space), seed=np.random.default_rng([seed, place // _SPREAD_OUT])).random(
        _SPREAD_OUT
    )
    return _setting_at(space, design[place % _SPREAD_OUT].tolist())


def _setting_at(space: Space, shares: Sequence[float]) -> dict[str, str]:
    return {key: _value_at(space[key], share) for key, share in zip(space, shares, strict=True)}


def _value_at(dimension: Dimension, share: float) -> str:
    """`share` is of the way from its first value to its last."""
    share = min(max(share, 0), 1 - 1e-9)
    if isinstance(dimension, OneOf):
        return dimension.values[int(share * dimension.size)]
    low, end = dimension.low, dimension.high + (dimension.step or 0)
    number = low * (end / low) ** share if dimension.is_log else low + (end - low) * share
    return dimension.value_at(number - (number - low) % dimension.step if dimension.step else number)


def _any_settings(space: Space, chance: random.Random) -> Iterator[Setting]:
    for _ in range(_TRIES):
        yield _setting_at(space, [chance.random() for _ in space])
    if math.prod(dimension.size for dimension in space.values()) <= _MOST_LISTED:
        for values in itertools.product(*map(all_values, space.values())):
            yield dict(zip(space, values, strict=True))


def all_values(dimension: Dimension) -> Sequence[str]:
    if isinstance(dimension, OneOf):
        return dimension.values
    return [str(number) for number in range(int(dimension.low), int(dimension.high) + 1, dimension.step or 1)]


def _promising(space: Space, history: Sequence[Tried], chance: random.Random) -> Iterator[Setting]:
    """Optuna's choice. Its neighbours follow, in case it has been tried. Among failures, those of the best do."""
    centre = _ask(space, history, chance.getrandbits(31))
    if _lies_among_failures(space, history, centre):
        centre = _best(history)
    yield centre
    for _ in range(_TRIES):
        key = chance.choice(list(space))
        neighbour = {**centre, key: _near(space[key], centre[key], chance)}
        if not _lies_among_failures(space, history, neighbour):
            yield neighbour


def _lies_among_failures(space: Space, history: Sequence[Tried], setting: Setting) -> bool:
    """A smooth model fits the edge of a failing region badly, and would go back into it again and again."""
    ended = [each for each in history if not each.is_pending]
    nearest = sorted(ended, key=lambda each: _distance(space, each.setting, setting))[:2]
    return all(each.score is None for each in nearest)


def _near(dimension: Dimension, value: str, chance: random.Random) -> str:
    if _is_unordered(dimension):
        return chance.choice(all_values(dimension))
    share = chance.gauss(_share_of(dimension, value), max(_NEAR, 1 / dimension.size))
    return _value_at(dimension, share)


def _is_unordered(dimension: Dimension) -> bool:
    return isinstance(dimension, OneOf) and not dimension.is_ordered


def _share_of(dimension: Dimension, value: str) -> float:
    if isinstance(dimension, OneOf):
        return (dimension.values.index(value) + 0.5) / dimension.size
    if dimension.is_log:
        return math.log(float(value) / dimension.low) / math.log(dimension.high / dimension.low)
    return (float(value) - dimension.low) / (dimension.high - dimension.low)


def _distance(space: Space, one: Setting, other: Setting) -> float:
    def along(key: str) -> float:
        if _is_unordered(space[key]):
            return one[key] != other[key]
        return _share_of(space[key], one[key]) - _share_of(space[key], other[key])

    return math.hypot(*map(along, space))


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[Any]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield optuna
    finally:
        optuna.logging.set_verbosity(verbosity)


def _ask(space: Space, history: Sequence[Tried], seed: int) -> Setting:
    with _quiet_optuna() as optuna:
        distributions = {key: _distribution(optuna.distributions, dimension) for key, dimension in space.items()}
        study = optuna.create_study(
            direction="maximize", sampler=optuna.samplers.GPSampler(seed=seed, n_startup_trials=1)
        )
        for tried, (score, constraints) in zip(history, _as_told(space, history), strict=True):
            study.enqueue_trial({key: _number_of(space[key], value) for key, value in tried.setting.items()})
            trial = study.ask(distributions)
            if not tried.is_pending:  # Optuna looks elsewhere than at a trial that is running
                for place, constraint in enumerate(constraints):
                    trial.set_constraint(str(place), constraint)
                study.tell(trial, score)
        return {key: _value_of(space[key], number) for key, number in study.ask(distributions).params.items()}


def _as_told(space: Space, history: Sequence[Tried]) -> Iterator[tuple[float, tuple[float, ...]]]:
    """The score and the constraints of each setting, for Optuna.

    Scores are shares of the best, so that the poor ones do not make the differences among the good look like noise.
    A failure breaks a constraint of its own, and has the figures of its nearest neighbour. With a bad score instead, it
    would hide the best settings, which are often the last ones that still fit in memory.
    """
    measured = [each for each in history if each.score is not None]
    best = max(each.score or 0.0 for each in measured)
    any_failed = any(each.score is None and not each.is_pending for each in history)
    for tried in history:
        nearest = min(measured, key=lambda each: _distance(space, each.setting, tried.setting))
        failure = (1.0 if tried.score is None else -1.0,) if any_failed else ()
        yield math.exp((nearest.score or 0.0) - best), nearest.excess + failure


def _distribution(kinds: Any, dimension: Dimension) -> Any:
    """A listed value stands as its place in the list."""
    if isinstance(dimension, OneOf):
        last = len(dimension.values) - 1
        return (
            kinds.IntDistribution(0, last) if dimension.is_ordered else kinds.CategoricalDistribution(range(last + 1))
        )
    if dimension.step:
        return kinds.IntDistribution(dimension.low, dimension.high, log=dimension.is_log, step=dimension.step)
    return kinds.FloatDistribution(dimension.low, dimension.high, log=dimension.is_log)


def _number_of(dimension: Dimension, value: str) -> float:
    if isinstance(dimension, Between):
        return int(value) if dimension.step else float(value)
    return dimension.values.index(value)


def _value_of(dimension: Dimension, number: float) -> str:
    return dimension.value_at(number) if isinstance(dimension, Between) else dimension.values[int(number)]
