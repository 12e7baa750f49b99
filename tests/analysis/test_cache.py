"""The prefix cache's hits, from counts that are worked out by hand. Every prompt has 100 tokens."""

import dataclasses
import math

import pytest

from tests.analysis.test_metrics import request, stored
from tests.helpers import figure, found


@pytest.mark.parametrize(
    "cached, replicas, rate",
    [
        ([None, 50, 50, 20], [None] * 4, 0.3),
        ([None] * 4, [None] * 4, math.nan),
        ([None, None, 50, 50], [0, 1, 0, 1], 0.25),
        ([None, None, 50, None], [0, 1, 0, 1], math.nan),  # the second server may never report any
        ([0, 300, 0, 0], [None] * 4, math.nan),
    ],
)
def test_a_missing_count_is_a_miss_only_on_a_server_that_gives_counts(tmp_path, cached, replicas, rate):
    done = [request(id, [1], cached_tokens=cached[id], replica=replicas[id]) for id in range(4)]
    assert figure(stored(tmp_path, done), "cache_hit_rate") == pytest.approx(rate, nan_ok=True)


@pytest.mark.parametrize(
    "planned, cached, unplanned",
    [
        ([0, 50, 50], [48, 48, 0], 0),  # the last has won the race
        ([0, 50, 50], [48, None, 48], 0),
        ([0, 30, 60], [30, 60, 0], 0),  # with prefixes of 30, 60 and 90
        ([0] + [50] * 30, [48] * 31, 48),  # whole blocks fall short of the plan, which hides nothing
        ([0, 50, 50], [96, 50, 0], 46),
        ([0, 0, 0], [48, 0, 48], 96),
    ],
)
def test_hits_are_unplanned_only_if_no_other_request_missed_them(tmp_path, planned, cached, unplanned):
    done = [
        dataclasses.replace(request(id, [1], cached_tokens=hit), planned_cached=planned[id], input_len=100)
        for id, hit in enumerate(cached)
    ]
    details = found(stored(tmp_path, done), "unplanned_cache_hits")["detail"]
    assert [f"found {unplanned} unplanned" in detail for detail in details] == [True] * bool(unplanned)
