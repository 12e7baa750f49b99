"""Requests are built a little ahead, and stored a little after."""

import itertools
import sys
import threading

import pytest
from steady_backend import SteadyBackend

from llm_bench.load.backlog import Backlog, Task
from llm_bench.load.driver import Observer, Plan, drive
from llm_bench.records import Load, Request
from tests.helpers import figure, in_process, raw
from tests.load.test_driver import due, engine, run, task
from tests.virtual import VirtualEngine


def test_an_endless_source_is_read_only_a_little_ahead_and_in_order():
    numbers, usual_s = itertools.count(), sys.getswitchinterval()
    backlog = Backlog((Task(Request([n], 1, 1000)) for n in numbers), lambda request: request, 1, lambda: None)
    assert [backlog.pop().job.prompt[0] for _ in range(1000)] == list(range(1000))
    backlog.close()
    assert next(numbers) <= 1000 + 250 and sys.getswitchinterval() == usual_s


def test_an_error_of_the_source_comes_after_the_tasks_before_it():
    def source():
        yield from (task() for _ in range(2000))
        raise ValueError("row 2001")

    backend = engine()
    with pytest.raises(ValueError, match="row 2001"):
        run(Plan(source(), Load.CLOSED, slots=4), backend)
    assert len(backend.seen) == 2000


def test_a_request_that_is_slow_to_build_holds_up_no_reply():
    all_others_finished = threading.Event()

    def source():
        yield from (Task(Request([1], 1, 100_000)) for _ in range(40))
        assert all_others_finished.wait(20)
        yield task()

    class Counting(Observer):
        def finished(self, done):
            if done.reply.id == 39:
                all_others_finished.set()

    plan = Plan(source(), Load.CLOSED, slots=1)
    assert drive(SteadyBackend(0), plan, itertools.count(), 100, observer=Counting()).finished == 41


def test_a_pause_moves_the_schedule_and_its_idle_time_is_not_measured():
    backend = engine()

    class Suspended(Observer):
        def wants_pause(self):
            return 1.4 < backend.time < 11.49

    window = run(Plan([task(1, due_s) for due_s in (0, 1, 2, 3)], Load.OPEN), backend, observer=Suspended())
    assert due(window) == pytest.approx([0, 1, 12, 13])  # held from 1.5 s to 11.5 s
    assert (window.paused_s, window.length_s) == pytest.approx((9.5, 4.5))


class Down(VirtualEngine):
    """It refuses everything from 3 s to 6 s, in a millisecond."""

    def submit(self, id, job):
        super().submit(id, job)
        if 3 <= self.time - self.began < 6:
            self.time += 0.001
            self.end(self.running.pop(id).reply, "error")

    def expect(self, streams):
        self.began = self.time


def test_a_closed_loop_weighs_an_outage_by_its_time(tmp_path):
    keys = "scenario=serve", "scenario.duration_s=10", "scenario.slo.ttft=1", "scenario.max_failure_rate=1"
    results = in_process(tmp_path, *keys, "scenario.warmup=0", "workload.output_len=7", backend=Down())
    assert figure(results, "slo_attainment") == pytest.approx(0.7, abs=0.02)


def test_an_engine_that_dies_leaves_a_partial_trial_with_every_finished_request(tmp_path):
    class Dying(VirtualEngine):
        def submit(self, id, job):
            if id == 10:
                raise MemoryError
            super().submit(id, job)

    keys = "scenario=serve", "scenario.concurrency=1", "scenario.warmup=0", "workload.output_len=7"
    results = in_process(tmp_path, *keys, backend=Dying())
    assert raw(results, "trials.csv")["partial"].iloc[-1] == 1 and figure(results, "requests_ok") == 10
    assert figure(results, "output_throughput") == pytest.approx(7 / 0.1)
    assert results.summary.query("metric == 'output_throughput'")["note"].item().startswith("partial")
