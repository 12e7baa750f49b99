"""Looking after every launch must not make the gate err more often than one look would."""

import numpy as np
import pytest
import scipy.stats

from llm_bench.analysis.comparison.sequential import Looks


def share_misled(tails):
    """Of fresh gates with no difference, those whose interval at some look lies wholly below the truth."""
    values = np.random.default_rng(12345).standard_normal((max(tails), 60_000))
    misled = np.zeros(values.shape[1], bool)
    for launches, tail in tails.items():
        t = values[:launches].mean(axis=0) / values[:launches].std(axis=0, ddof=1) * np.sqrt(launches)
        misled |= t < scipy.stats.t.ppf(tail, launches - 1)
    return misled.mean()


@pytest.mark.parametrize("last", [4, 7, 30])
def test_all_looks_together_err_as_often_as_one(last):
    looks = Looks()
    levels = {launches: looks.next_level(launches, launches / last) for launches in range(3, last + 1)}
    assert share_misled({launches: level.tail for launches, level in levels.items()}) == pytest.approx(0.025, abs=0.002)
    assert sum(level.false_alarms for level in levels.values()) == pytest.approx(0.005)
    assert share_misled(dict.fromkeys(levels, 0.025)) > 0.035  # as it would be without the correction


def test_a_single_look_is_an_ordinary_one():
    assert Looks().next_level(5, 1.0) == pytest.approx((0.025, 0.005), rel=1e-3)
