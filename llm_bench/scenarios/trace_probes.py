"""Tries a trace at its own times against the SLOs: at some speed, and as the share of one of several replicas.

A virtual clock replays every share in full. In real time the hardest stretches of all shares run first, until the
misses are too many, or what is left is very unlikely to make them so.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.bench import Bench
from llm_bench.load.backlog import Task
from llm_bench.load.hard_stretches import Stretch, hardest_first, queued_s
from llm_bench.load.plan import Attempt, Plan
from llm_bench.records import Done, Load, Point
from llm_bench.records.clock import show_duration
from llm_bench.scenarios.loops import pilot, warm_up
from llm_bench.scenarios.slo_search import PILOT_SLOTS, Served, SloSearch
from llm_bench.workloads.file import File

_SURE_PACE = 0.8  # of the pilot's. A slower model ends a stretch only where the real queue is empty too.
_LEAD_TASKS, _LEAST_LEAD_S = 3, 1.0
_UNSEEN_MISSES = 3  # a sample with no miss puts their share below this many in its size, with 95% confidence
_FEWEST_STRETCHES = 3  # that can stand for the rest
_MOST_NAMED = 4


@dataclass
class _Tally:
    """Of one probe."""

    allowed: float  # misses, over the whole trace
    lone_misses: int = 0  # of requests that had the engine to themselves
    misses: list[int] = field(default_factory=list)  # of each stretch so far
    requests: list[float] = field(default_factory=list)
    spans_s: list[tuple[float, float]] = field(default_factory=list)  # in the trace
    rows: int = 0
    passed: bool | None = None

    def most_misses(self, whole: float) -> float:
        """What is left is no harder than the later half of what has run, whose share of misses bounds its own."""
        done = np.cumsum(self.requests)
        later = done > done[-1] / 2
        share = (np.dot(self.misses, later) + _UNSEEN_MISSES) / np.dot(self.requests, later)
        return float(sum(self.misses) + (whole - done[-1]) * (share if later.sum() >= _FEWEST_STRETCHES else 1))


class TraceProber:
    def __init__(self, keys: SloSearch, bench: Bench, request_s: float) -> None:
        file = bench.workload
        assert isinstance(file, File) and file.outline.due_s is not None
        self._keys, self._bench, self._file = keys, bench, file
        self.speed, self._times_s = file.speed, file.outline.due_s * file.speed
        self._sizes = file.rough_lengths  # prompt tokens, output tokens and requests
        self._is_whole = bench.backend.virtual
        self._lead_s = max(_LEAST_LEAD_S, keys.slo.ttft or 0, _LEAD_TASKS * file.outline.task_s(request_s))
        rows_per_s = _SURE_PACE * pilot(bench, {}, *PILOT_SLOTS) / file.outline.turns_each
        self._work_s = self._sizes / self._sizes.mean(axis=0).clip(min=1) / rows_per_s
        self._tallies: dict[tuple[float, int | None], _Tally] = {}
        self._probes = self._trials = 0
        self._was_stopped = False
        self._rough, self._real = np.zeros(3), np.zeros(3)  # the sizes of what was served, as estimated and as counted

    # Where to start

    def _seems_to_pass(self, speed: float, replicas: int) -> bool:
        slo = self._keys.slo
        waits_s = queued_s(self._times_s[::replicas] / speed, self._work_s[::replicas]).max(axis=1)
        return bool(np.quantile(waits_s, self._keys.attainment) <= (slo.ttft or slo.e2e_latency or self._lead_s))

    def likely_speed(self) -> float:
        speeds = (2.0**power for power in range(10, -10, -1))
        return next((speed for speed in speeds if self._seems_to_pass(speed, 1)), self.speed)

    def likely_replicas(self) -> int:
        return next(count for count in range(1, len(self._times_s) + 1) if self._seems_to_pass(self.speed, count))

    # Probes

    def passes(self, speed: float) -> bool | None:
        """None if too many requests missed although they had the engine to themselves."""
        return self._probe(speed, None, {"speed": float(f"{speed:.4g}")})

    def passes_with(self, replicas: int) -> bool | None:
        return self._probe(self.speed, replicas, {"replicas": replicas})

    def _probe(self, speed: float, replicas: int | None, label: dict[str, float]) -> bool | None:
        if self._is_whole and (speed, replicas) in self._tallies:  # a second try would be the same
            return self._tallies[speed, replicas].passed
        self._probes += 1
        bench, whole, began = self._bench, self._sizes[:, 2].sum(), self._bench.clock.now()
        tally = self._tallies[speed, replicas] = _Tally(allowed=(1 - self._keys.attainment) * whole + 1e-9)
        point, why = Point({"probe": self._probes, **label, "arrival": "trace"}), ""
        stretches = self._stretches(speed, replicas or 1)
        if self._probes == 1:
            most = show_duration(sum(self._length_s(each, speed) for each in stretches))
            bench.say_how_long(f"A probe replays the hardest stretches first. Near the limit it may need all {most}.")
        for stretch in stretches:
            if bench.clock.now() - began > (self._keys.time_limit_s or math.inf) and not self._is_whole:
                why = "it was not settled within scenario.time_limit_s"
                break
            tally.misses.append(self._replay(stretch, speed, point, tally))
            tally.requests.append(self._sizes[stretch.judged, 2].sum())
            tally.spans_s.append(tuple(self._times_s[stretch.judged[[0, -1]]] + self._file.start_s))
            tally.rows += len(stretch.judged)
            if sum(tally.misses) > tally.allowed:
                why = "too many requests missed an SLO"
            if why or (not self._is_whole and tally.most_misses(whole) <= tally.allowed):
                break
        tally.passed = None if tally.lone_misses > tally.allowed else not why
        bench.result(point, [catalog.PROBE_PASSED.fact(int(not why), note=why)])
        if not bench.backend.forecast:
            bench.say(f"{Point(label).name} {f'missed, since {why}' if why else 'passed'}.")
        return tally.passed

    def _stretches(self, speed: float, replicas: int) -> list[Stretch]:
        if self._is_whole:
            rows = np.arange(len(self._times_s))
            return [Stretch(rows[first::replicas], rows[first::replicas]) for first in rows[:replicas]]
        least_s = max(self._keys.duration_s, 4 * self._lead_s)
        return hardest_first(self._times_s / speed, self._work_s, replicas, least_s, self._lead_s)

    def _length_s(self, stretch: Stretch, speed: float) -> float:
        return float(np.ptp(self._times_s[stretch.sent])) / speed

    def _replay(self, stretch: Stretch, speed: float, point: Point, tally: _Tally) -> int:
        """Returns how many of its judged requests missed."""
        bench, attempt = self._bench, Attempt()
        while True:
            self._trials += 1
            if self._was_stopped:  # a server may still be working on the requests that were cancelled
                warm_up(bench, {}, 1, 1, self._trials)
            watch = _Watch(self._keys, tally.allowed - sum(tally.misses))
            plan = Plan(
                self._tasks(stretch, speed),
                Load.OPEN,
                give_up=watch.has_failed_with,
                watch=watch.note,
                keeps_done=False,
                expected_s=self._length_s(stretch, speed),
                pace=attempt.pace,
            )
            with bench.checked_trial(plan, point, again=attempt.number > 0) as trial:
                self._was_stopped = trial.window.stopped
                following = bench.attempt_after(attempt, trial.window)
                if trial.window.pauses:
                    following = following or attempt._replace(number=attempt.number + 1)
                trial.is_void = following is not None
            if following is None:
                break
            attempt = following
        tally.lone_misses += watch.lone_misses(may_be_tied=point.load_name == "speed")
        if not trial.window.stopped:
            self._rough += self._sizes[stretch.sent].sum(axis=0)
            self._real += watch.sizes
        return watch.misses

    def _tasks(self, stretch: Stretch, speed: float) -> Iterator[Task]:
        sent, judged = stretch.sent, stretch.judged[[0, -1]]
        first_s, (begins_s, ends_s) = self._times_s[sent[0]] / speed, self._times_s[judged] / speed
        for task in self._bench.replay(sent.tolist(), speed, self._trials):
            due_s = task.due_s or 0.0
            is_lead = not begins_s - 1e-9 <= due_s <= ends_s + 1e-9
            yield replace(task, due_s=max(0.0, due_s - first_s), is_lead=is_lead)

    # The answer

    def served_at(self, speed: float) -> Served:
        """Over the whole trace. A text's tokens are known only once it is sent, so those sent set the scale."""
        length_s = float(np.ptp(self._times_s)) / speed
        prompt, output, requests = (
            self._sizes.sum(axis=0) * self._real / self._rough.clip(min=1) / (length_s or math.nan)
        )
        return Served(requests, prompt, output)

    def what_was_replayed(self, speed: float, replicas: int | None = None) -> str:
        tally = self._tallies[speed, replicas]
        if tally.rows == len(self._times_s):
            return "all of the trace was replayed"
        spans = list(
            dict.fromkeys(f"{math.floor(begins):,} to {math.ceil(ends):,} s" for begins, ends in tally.spans_s)
        )
        more = f", and {len(spans) - _MOST_NAMED} more" if spans[_MOST_NAMED:] else ""
        return (
            f"it rests on {tally.rows:,} of the trace's {len(self._times_s):,} rows, in its hardest stretches: "
            f"{', '.join(spans[:_MOST_NAMED])}{more}"
        )


class _Watch:
    def __init__(self, keys: SloSearch, allowed: float) -> None:
        self._slo, self._allowed = keys.slo, allowed
        self.sizes = np.zeros(3)
        self._lives: list[tuple[float, float]] = []
        self._missed: list[int] = []  # places among those

    @property
    def misses(self) -> int:
        return len(self._missed)

    def note(self, done: Done) -> None:
        """Of every request, the lead-in's and the cancelled too."""
        self._lives.append((done.due, done.end))
        self.sizes += done.input_len or done.reply.prompt_tokens or 0, done.reply.output_tokens, 1

    def has_failed_with(self, done: Done) -> bool:
        if not (done.is_lead or done.stalled or self._slo.met_by(done)):
            self._missed.append(len(self._lives) - 1)
        return self.misses > self._allowed

    def lone_misses(self, may_be_tied: bool) -> int:
        """No lower speed parts requests that are due at the same time, so those may count as one."""
        lives = np.array(self._lives).reshape(-1, 2)
        dues, ends = np.sort(lives, axis=0).T
        due, end = lives[self._missed].T
        own = dues.searchsorted(due, "right") - dues.searchsorted(due) if may_be_tied else 1
        return int((dues.searchsorted(end, "right") - ends.searchsorted(due) <= own).sum())
