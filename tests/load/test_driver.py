"""The driver alone, on a virtual clock that starts at 0. A request of one token takes 1 s."""

import gc
import itertools
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from steady_backend import SteadyBackend

from llm_bench.load.backlog import Task
from llm_bench.load.driver import Plan, drive
from llm_bench.records import Load, Request, ResetCache
from tests.virtual import VirtualEngine


def engine(kind=VirtualEngine, **options):
    return kind(ttft_s=1.0, tpot_s=1.0, start=0.0, **options)


def task(tokens=1, due_s=None, then=None):
    return Task(Request([1], tokens), due_s, then and (lambda reply: then))


def run(plan, backend=None, timeout_s=100, **options):
    backend = backend or engine()
    window = drive(backend, plan, itertools.count(), timeout_s, clock=backend.clock, **options)
    window.done.sort(key=lambda done: done.reply.id)
    return window


def due(window):
    return [done.due for done in window.done]


def sent(window):
    return [done.reply.sent for done in window.done]


def statuses(window):
    return [done.reply.status for done in window.done]


def test_a_batch_is_due_at_once_and_its_window_ends_with_its_last_reply():
    window = run(Plan([task(1), task(3), task(2)]))
    assert (due(window), window.start, window.end) == ([0, 0, 0], 0, 3)


def test_an_open_loop_sends_on_time_however_slow_the_engine_is():
    window = run(Plan([task(5, due_s) for due_s in (0, 0.1, 2)], Load.OPEN), engine(slots=1))
    assert sent(window) == due(window) == [0, 0.1, 2]
    assert [done.end for done in window.done] == [5, 10, 15]


def test_in_a_closed_loop_a_request_is_due_when_a_slot_becomes_free():
    assert due(run(Plan([task(3), task(1), task(1), task(2), task(1)], Load.CLOSED, slots=2))) == [0, 0, 1, 2, 3]


def test_in_lockstep_the_next_round_waits_for_the_slowest_request():
    assert due(run(Plan([task(3), task(1), task(1), task(1)], Load.ROUNDS, slots=2, lockstep=True))) == [0, 0, 3, 3]


def test_a_request_behind_the_cap_keeps_its_due_time_and_records_the_wait():
    window = run(Plan([task(2, 0), task(1, 0.5)], Load.OPEN, slots=1))
    assert (due(window), sent(window), [done.held_s for done in window.done]) == ([0, 0.5], [0, 2], [0, 1.5])


def test_a_client_that_is_late_still_times_from_the_due_time():
    class SlowToTake(VirtualEngine):
        def submit(self, id, job):
            super().submit(id, job)
            self.block(0.5)

    window = run(Plan([task(1, 0), task(1, 0.125), task(1, 0.25)], Load.OPEN), engine(SlowToTake))
    assert (due(window), sent(window)) == ([0, 0.125, 0.25], [0, 0.5, 1])


def test_a_conversation_keeps_its_slot_while_its_user_thinks():
    window = run(Plan([task(then=task(due_s=2)), task()], Load.CLOSED, slots=1))
    assert due(window) == [0, 3, 4]


@pytest.mark.parametrize("limit, expected", [({"duration_s": 2.5}, [0, 1, 2]), ({"max_requests": 3}, [0, 1, 2])])
def test_a_limit_counts_follow_ups_and_ends_an_endless_source(limit, expected):
    conversations = (task(then=task()) for _ in itertools.count())
    window = run(Plan(conversations, Load.CLOSED, slots=1, ahead=1, **limit))
    assert due(window) == expected and set(statuses(window)) == {"ok"}


def test_a_request_times_out_from_when_it_was_sent_and_has_no_follow_up():
    window = run(Plan([task(10, 1, then=task()), task(2, 3)], Load.OPEN), timeout_s=2.5)
    assert statuses(window) == ["timeout", "ok"]
    assert (window.done[0].end, window.done[0].reply.error) == (3.5, "not finished within scenario.timeout_s=2.5")


def test_a_reply_that_a_blocking_engine_finishes_too_late_is_a_timeout():
    class Blocking(VirtualEngine):
        def poll(self, until):
            return super().poll(float("inf"))

    assert statuses(run(Plan([task(5)]), engine(Blocking), timeout_s=2)) == ["timeout"]


def test_a_side_task_needs_no_slot():
    window = run(Plan([task(3)], slots=1, side=[Task(ResetCache(), due_s=1.5, then=lambda reply: task())]))
    assert sent(window) == [0, 1.5, 1.5]
    assert [bool(done.command) for done in window.done] == [False, True, False]


def test_giving_up_cancels_what_runs_and_sends_nothing_more():
    window = run(Plan([task(1, 0), task(9, 0.5), task(1, 2)], Load.OPEN, give_up=lambda done: True))
    assert (statuses(window), window.stopped, window.end) == (["ok", "cancelled"], True, 1)


def test_a_silent_engine_gives_no_sign_of_life_but_an_idle_plan_does():
    beats = []
    run(Plan([task(50)]), beat=beats.append, timeout_s=10)
    assert beats == []
    run(Plan([task(1, due_s=1)], Load.OPEN), beat=beats.append)
    assert beats[:4] == [0, 0, 0, 0]


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=12), st.integers(1, 4))
def test_every_task_is_sent_once_in_order_never_early_and_within_the_cap(tokens_and_gaps, slots):
    times = list(itertools.accumulate(gap for _, gap in tokens_and_gaps))
    tasks = [task(tokens, due_s) for (tokens, _), due_s in zip(tokens_and_gaps, times, strict=True)]
    backend = engine()
    window = run(Plan(tasks, Load.OPEN, slots=slots), backend)
    assert due(window) == times and backend.most_at_once <= slots
    assert sent(window) == [done.due + done.held_s for done in window.done]


def test_a_turn_that_is_slow_to_build_holds_up_no_other_request_and_is_due_once_built():
    other_was_sent = threading.Event()

    class Signalling(SteadyBackend):
        def submit(self, id, job):
            super().submit(id, job)
            if id == 1:
                other_was_sent.set()

    def slow_turn(reply):
        assert other_was_sent.wait(10)
        return task()

    plan = Plan([Task(Request([1], 1), 0.0, slow_turn), task(due_s=0.2)], Load.OPEN)
    done = sorted(drive(Signalling(0), plan, itertools.count(), 100).done, key=lambda done: done.reply.id)
    assert len(done) == 3 and done[2].due > done[1].reply.sent


@pytest.mark.parametrize("client_apart, calls", [(False, set()), (True, {"freeze", "unfreeze"})])
def test_only_a_process_that_holds_no_engine_is_spared_the_collector(monkeypatch, client_apart, calls):
    backend, seen = engine(), set()
    backend.client_apart = client_apart
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda name=name: seen.add(name))
    run(Plan([task(3)]), backend)
    assert seen == calls
