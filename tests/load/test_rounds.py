"""How a long plan is cut into rounds."""

import itertools

import pytest

from llm_bench.load import rounds
from llm_bench.load.backlog import Task
from llm_bench.records import Request


def tasks_of(lengths):
    return (Task(Request([place], length)) for place, length in enumerate(lengths))


@pytest.mark.parametrize(
    "total, slots, sizes", [(100, 8, [24, 24, 24, 28]), (32, 8, [16, 16]), (9, 8, [9]), (5, 8, [5]), (7, 1, [3, 4])]
)
def test_a_closed_loop_is_cut_between_waves(total, slots, sizes):
    assert [len(tasks) for tasks in rounds.of_closed_loop(tasks_of([4] * total), slots, total)] == sizes


def test_a_round_grows_until_a_long_request_no_longer_leaves_the_other_slot_idle():
    """Beside one of 100 tokens, eight of 10 keep two slots busy for 90% of the time."""
    endless = tasks_of(itertools.chain([100], itertools.repeat(10)))
    assert [len(tasks) for tasks in itertools.islice(rounds.of_closed_loop(endless, 2, None), 2)] == [1 + 8, 6]


@pytest.mark.parametrize(
    "total, in_flight, sizes", [(160, 0.5, [50, 50, 60]), (20, 1, [20]), (200, 10, [80, 120]), (0, 1, [])]
)
def test_an_open_loops_rounds_outlast_their_requests_and_keep_every_task(total, in_flight, sizes):
    cut = list(rounds.of_open_loop(tasks_of([4] * total), in_flight))
    assert list(map(len, cut)) == sizes and [task.job.prompt[0] for tasks in cut for task in tasks] == [*range(total)]
