"""Requests are built a little ahead, and stored a little after."""

import itertools
import sys
import threading
import time

import pytest
from steady_backend import SteadyBackend

from llm_bench.backends.client_hooks import ClientHooks
from llm_bench.load.backlog import Backlog, Pace, Task
from llm_bench.load.driver import Observer, Plan, drive
from llm_bench.load.tally import Tally
from llm_bench.records import Load, Request
from tests.analysis.test_metrics import request
from tests.helpers import figure, in_process, raw, rows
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


def slow_to_build(count):
    for _ in range(count):
        time.sleep(0.02)
        yield task()


@pytest.mark.timing
def test_the_wait_for_a_prompt_is_no_latency_in_a_closed_loop_and_is_counted():
    window = drive(SteadyBackend(0), Plan(slow_to_build(50), Load.CLOSED, slots=8), itertools.count(), 100)
    waits_s = sorted(done.reply.sent - done.due for done in window.done)
    assert window.was_starved and waits_s[40] < 0.05  # eight slots would each wait 160 ms


def test_tasks_that_could_not_be_built_in_time_are_built_beforehand():
    plan = Plan(slow_to_build(40), Load.CLOSED, slots=8, pace=Pace(tasks_per_s=100, tasks=40))
    assert drive(SteadyBackend(0), plan, itertools.count(), 100).late_prompts == 0


def test_live_throughput_is_steady_though_requests_end_in_waves():
    tally, seen = Tally(), []
    for second in range(1, 100):
        if second % 15 == 0:
            for _ in range(4):
                tally.add(request(0, [second - 14, second], [1, 299], due=second - 15))
        seen.append(tally.recent(second, quiet_s=second % 15).tokens_per_s)
    assert seen[14:] == pytest.approx([4 * 300 / 15] * 85)


def test_a_pause_moves_the_schedule_and_its_idle_time_is_not_measured():
    backend = engine()

    class Suspended(Observer):
        def wants_pause(self):
            return 1.4 < backend.time < 11.49

    window = run(Plan([task(1, due_s) for due_s in (0, 1, 2, 3)], Load.OPEN), backend, observer=Suspended())
    assert due(window) == pytest.approx([0, 1, 12, 13])  # held from 1.5 s to 11.5 s
    assert (window.paused_s, window.length_s) == pytest.approx((9.5, 4.5))


class Down(VirtualEngine, ClientHooks):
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


@pytest.mark.parametrize(
    "keys",
    [
        ("workload.output_len=7", "workload.turns=3", "workload.think_s=0.5"),
        ("workload.output_len=330", "scenario.duration_s=33"),  # no request has succeeded when the outage begins
    ],
)
def test_so_it_does_with_conversations_and_with_long_replies(tmp_path, model, keys):
    class DownOnceWarm(Down):
        def expect(self, streams):
            self.began = self.time - (3 if "workload.output_len=330" in keys else 0) if self.seen else -100

    usual = "scenario=serve", "scenario.duration_s=10", "scenario.slo.ttft=1", "scenario.max_failure_rate=1"
    results = in_process(tmp_path, *usual, *keys, backend=DownOnceWarm(model=str(model)))
    assert figure(results, "slo_attainment") == pytest.approx(0.7 if len(keys) == 3 else 0.85, abs=0.07)


def test_a_trial_that_was_cut_off_shows_no_collapse_and_no_flattering_attainment(tmp_path):
    class Dying(VirtualEngine):
        def submit(self, id, job):
            if id == 300:
                raise MemoryError
            super().submit(id, job)

    keys = "scenario=serve", "scenario.rate=10", "scenario.arrival=constant", "scenario.duration_s=60"
    keys += "scenario.warmup=0", "scenario.slo.ttft=1", "workload.output_len=500"
    results = in_process(tmp_path, *keys, backend=Dying())  # each request takes 5 s, and it dies after 30
    throughput = results.over_time.query("metric == 'output_throughput' and start_s >= 6")
    assert 22 <= throughput["end_s"].max() <= 25 and throughput["value"].tolist() == pytest.approx(
        [5000] * len(throughput), rel=0.01
    )
    assert figure(results, "steady_output_throughput") == pytest.approx(5000, rel=0.01)
    assert "were in flight" in rows(results.summary, "slo_attainment")["note"].item()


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
