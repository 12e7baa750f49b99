"""The times at which an open loop sends."""

import numpy as np
import pytest

from llm_bench.load.arrivals import arrival_times


@pytest.mark.parametrize(
    "arrival, burstiness, variation", [("constant", 1, 0), ("poisson", 1, 1), ("gamma", 0.25, 2), ("gamma", 4, 0.5)]
)
def test_arrivals_have_the_rate_and_the_spread_of_their_law(arrival, burstiness, variation):
    gaps = np.diff(arrival_times(20_000, 50, arrival, burstiness, seed=3))
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.02, variation), rel=0.05, abs=1e-6)


@pytest.mark.parametrize("count", [1, 2, 50])
@pytest.mark.parametrize("burstiness", [5e-324, 1e-9, 1e308])
def test_any_burstiness_gives_finite_times_at_the_rate_asked_for(burstiness, count):
    times = arrival_times(count, 10, "gamma", burstiness, seed=0)
    assert times == sorted(times) and times[-1] == pytest.approx((count - 1) / 10)
