"""Which keys of a search mattered: a least-squares fit in which each key adds a curve of its own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from llm_bench.store.table import Array

_CHANCE = 0.05  # that any key which does nothing is said to matter
_FEWEST_SPARE = 4  # launches beyond the fit's terms


class Effect(NamedTuple):
    key: str
    factor: float  # of the figure, between the key's worst value and its best
    is_clear: bool  # it is more than the fit's scatter explains


def key_effects(settings: Sequence[Mapping[str, str]], logs: Sequence[float]) -> list[Effect]:
    """The largest first. `logs` are the logarithms of the figure. Empty if there are too few to tell."""
    terms = {key: _terms([setting[key] for setting in settings]) for key in (settings[0] if settings else ())}
    if not terms:
        return []
    target = np.array(logs)
    weights, squares, rank = _fit(list(terms.values()), target)
    if (spare := len(logs) - rank) < _FEWEST_SPARE:
        return []
    found, start = [], 0
    for key, own in terms.items():
        curve = own @ weights[start : (start := start + own.shape[1])]
        _, squares_without, rank_without = _fit([other for name, other in terms.items() if name != key], target)
        if freedom := rank - rank_without:  # otherwise it had one value, or always changed together with another key
            ratio = max(0.0, squares_without - squares) / freedom / max(squares / spare, 1e-12)
            found.append(
                Effect(key, math.exp(np.ptp(curve)), bool(fdtrc(freedom, spare, ratio) < _CHANCE / len(terms)))
            )
    return sorted(found, key=lambda effect: (not effect.is_clear, -effect.factor))


def _terms(values: Sequence[str]) -> Array:
    """A few values get a level each. Many numbers get a parabola, over their logarithms if they span a wide range."""
    distinct = list(dict.fromkeys(values))
    try:
        numbers = np.array(values, dtype=float) if len(distinct) > 3 else None
    except ValueError:
        numbers = None
    if numbers is None or not np.isfinite(numbers).all():
        return np.array([[value == level for level in distinct[1:]] for value in values], dtype=float)
    if numbers.min() > 0 and numbers.max() > 4 * numbers.min():
        numbers = np.log(numbers)
    centred = (numbers - numbers.mean()) / numbers.std()
    return np.column_stack([centred, centred**2])


def _fit(terms: Sequence[Array], target: Array) -> tuple[Array, float, int]:
    """The weights, the sum of the squared errors, and the number of independent terms."""
    matrix = np.column_stack([*terms, np.ones(len(target))])
    weights, _, rank, _ = np.linalg.lstsq(matrix, target)
    return weights, float(((matrix @ weights - target) ** 2).sum()), int(rank)
