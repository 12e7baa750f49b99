"""How a long plan is cut into rounds."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bench.load import rounds
from llm_bench.load.backlog import Task
from llm_bench.records import Request


def tasks_of(lengths):
    return (Task(Request([place], length)) for place, length in enumerate(lengths))


@pytest.mark.parametrize(
    "total, slots, sizes", [(100, 8, [24, 24, 24, 28]), (32, 8, [16, 16]), (9, 8, [9]), (5, 8, [5]), (7, 1, [3, 4])]
)
def test_a_closed_loop_is_cut_between_waves(total, slots, sizes):
    assert [len(tasks) for tasks in rounds.by_count(tasks_of([4] * total), slots, total)] == sizes


def test_a_round_grows_until_a_long_request_no_longer_leaves_the_other_slot_idle():
    """Beside one of 100 tokens, eight of 10 keep two slots busy for 90% of the time."""
    endless = tasks_of(itertools.chain([100], itertools.repeat(10)))
    assert [len(tasks) for tasks in itertools.islice(rounds.by_count(endless, 2, None), 2)] == [1 + 8, 6]


@pytest.mark.parametrize(
    "task_s, total_s, length_s", [(0.1, 600, 1), (2, 160, 16), (0.05, 2, 0.5), (1, 5, 2.5), (9, 5, 5), (0.5, None, 4)]
)
def test_an_open_loops_rounds_are_short_but_outlast_its_requests(task_s, total_s, length_s):
    assert rounds.round_length_s(task_s, total_s) == pytest.approx(length_s)


@given(st.lists(st.floats(0, 3), min_size=1, max_size=30), st.floats(0.1, 5))
def test_cutting_by_time_keeps_every_task_and_every_gap(gaps, length_s):
    times = list(itertools.accumulate(gaps))
    cut = list(rounds.by_time((Task(place, time) for place, time in enumerate(times)), length_s))
    assert [task.job for tasks in cut for task in tasks] == list(range(len(times)))
    assert all(tasks[-1].due_s - tasks[0].due_s < length_s + 1e-6 for tasks in cut)
    kept = [later - earlier for tasks in cut for earlier, later in itertools.pairwise([0, *(t.due_s for t in tasks)])]
    assert kept == pytest.approx(gaps, abs=1e-9)
