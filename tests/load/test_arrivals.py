"""The times at which an open loop sends."""

import numpy as np
import pytest

from llm_bench.load.arrivals import arrivals


@pytest.mark.parametrize(
    "arrival, burstiness, variation", [("constant", 1, 0), ("poisson", 1, 1), ("gamma", 0.25, 2), ("gamma", 4, 0.5)]
)
def test_arrivals_have_the_rate_and_the_spread_of_their_law(arrival, burstiness, variation):
    gaps = np.diff(list(arrivals(20_000, 50, arrival, burstiness, seed=3)))
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.02, variation), rel=0.05, abs=1e-6)


@pytest.mark.parametrize("count", [1, 2, 50])
@pytest.mark.parametrize("burstiness", [5e-324, 1e-9, 1e308])
def test_any_burstiness_gives_finite_times_at_the_rate_asked_for(burstiness, count):
    times = list(arrivals(count, 10, "gamma", burstiness, seed=0))
    assert times == sorted(times) and times[-1] == pytest.approx((count - 1) / 10)


def test_a_long_schedule_is_made_in_blocks_that_join_up():
    times = np.array(list(arrivals(100_000, 50.0, "poisson", 1.0, seed=3)))
    assert len(times) == 100_000 and times[-1] == pytest.approx(99_999 / 50) and np.diff(times).min() > 0
    assert np.diff(times).std() == pytest.approx(1 / 50, rel=0.02)
    assert next(arrivals(10**9, 50.0, "poisson", 1.0, seed=3)) == 0
