"""Splits each request's latency by laying its events over its core's steps. docs/steps.md has the method."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from llm_bench.records import Load
from llm_bench.records.steps import Event
from llm_bench.store import step_summary
from llm_bench.store.run_record import RunRecord
from llm_bench.store.step_summary import GAP, IDLE, IN_MODEL, QUEUED, RUNNING
from llm_bench.store.stored import Array, Recorded, Requests, Trial

# Rows of `CoreTimeline.during`, after those of the activities.
_FOR_PREFILL, _PREFILL_TOKENS = IDLE + 1, IDLE + 2
_ROUNDING_S = 2e-6


class Spread:
    """Amounts that each accrue evenly over a span of time. The spans are in order, and do not overlap."""

    def __init__(self, starts: Array, lengths: Array, amounts: Array) -> None:
        """`amounts` has a row for each kind."""
        self._starts, self._lengths, self._amounts = starts, np.maximum(lengths, 1e-9), amounts
        self._totals = amounts.cumsum(axis=1)

    def until(self, times: Array) -> Array:
        spans = (self._starts.searchsorted(times, "right") - 1).clip(min=0)
        left = 1 - ((times - self._starts[spans]) / self._lengths[spans]).clip(0, 1)
        return self._totals[:, spans] - left * self._amounts[:, spans]


class CoreTimeline:
    """What one core did when. A step that waited for the core, and not the core for it, counts mostly as a gap."""

    def __init__(self, steps: Recorded) -> None:
        self.starts, length_s, core_s = steps["start_us"] / 1e6, steps["model_s"], steps["core_s"]
        self.ends, model_s, gap_s = self.starts + length_s, length_s - core_s, np.nan_to_num(steps["gap_s"])
        tokens = steps["prefill_tokens"]
        prefills = tokens > 0
        amounts = model_s * ~prefills, model_s * prefills, core_s, _for_prefill(steps, model_s), tokens
        self._steps = Spread(self.starts, length_s, np.array(amounts))
        self._gaps = Spread(self.starts - gap_s, gap_s, gap_s[None])

    def during(self, since: Array, until: Array) -> Array:
        """A row for each activity and the two after them, and a column for each span."""
        decode_s, prefill_s, core_s, for_prefill_s, tokens = self._steps.until(until) - self._steps.until(since)
        gap_s = core_s + (self._gaps.until(until) - self._gaps.until(since))[0]
        idle_s = until - since - decode_s - prefill_s - gap_s
        return np.array([decode_s, prefill_s, gap_s, idle_s, for_prefill_s, tokens])


def _for_prefill(steps: Recorded, model_s: Array) -> Array:
    """By how much its prefill lengthened each step, going by the steps that only decoded as many requests."""
    tokens, decoding = steps["prefill_tokens"], steps["decode_requests"]
    only_decodes = tokens == 0
    if not only_decodes.any():
        return model_s * tokens / (tokens + steps["decode_tokens"])
    sizes, of_size, counts = np.unique(decoding[only_decodes], return_inverse=True, return_counts=True)
    usual_s = np.interp(decoding, sizes, np.bincount(of_size, model_s[only_decodes]) / counts)
    return np.where(only_decodes, 0.0, (model_s - usual_s).clip(min=0))


class Split(NamedTuple):
    """Of each request's time from when it was due. The last axis of each array is the request."""

    front_end_s: Array
    core_s: Array  # by place, and by activity. A wait for one of the client's own slots counts as queued and idle.
    held_s: Array  # that wait
    prefill_s: Array  # these three divide the model's time while it was running
    decode_s: Array
    behind_prefill_s: Array

    @property
    def overhead_s(self) -> Array:
        """The time in the front end, and that in the core during which the model did not run."""
        return self.front_end_s + self.core_s[:, [GAP, IDLE]].sum(axis=(0, 1)) - self.held_s

    @property
    def parts_s(self) -> dict[str, Array]:
        """By the names of their metrics. They add up to the whole."""
        by_place = self.core_s.sum(axis=1)
        return {
            "front_end_time": self.front_end_s,
            "queue_time": by_place[QUEUED],
            "prefill_time": self.prefill_s,
            "decode_time": self.decode_s,
            "behind_prefill_time": self.behind_prefill_s,
            "preempted_time": by_place[step_summary.PREEMPTED],
            "between_steps_time": self.core_s[RUNNING, [GAP, IDLE]].sum(axis=0),
        }


class _Samples:
    """The events of each sample of each request, in the order of their requests. A missing time is infinite."""

    def __init__(self, events: Recorded) -> None:
        order = np.lexsort((events["sample"], events["request"]))
        request, sample, time = events["request"][order], events["sample"][order], events["time_us"][order] / 1e6
        kind, tokens = events["event"][order], events["tokens"][order]
        is_first = np.ones(len(order), bool)
        is_first[1:] = (np.diff(request) != 0) | (np.diff(sample) != 0)
        of_sample = is_first.cumsum() - 1
        self.request, self.core = request[is_first], events["core"][order][is_first]

        def first(event: Event, values: Array) -> Array:
            found, rows = np.full(len(self.request), np.inf), np.flatnonzero(kind == event)[::-1]
            found[of_sample[rows]] = values[rows]
            return found

        self.reached, self.scheduled = first(Event.REACHED, time), first(Event.SCHEDULED, time)
        self.prefilled, self.finished = first(Event.PREFILLED, time), first(Event.FINISHED, time)
        self.prompt_tokens, self.prefill_tokens = first(Event.REACHED, tokens), first(Event.SCHEDULED, tokens)
        # A preemption lasts until what it has cost is computed again.
        rows = np.flatnonzero(kind != Event.SCHEDULED)
        following = np.append(np.where(np.diff(of_sample[rows]) == 0, time[rows[1:]], np.inf), np.inf)[: len(rows)]
        is_preemption = kind[rows] == Event.PREEMPTED
        self.preempted, self.preempted_at = of_sample[rows[is_preemption]], time[rows[is_preemption]]
        self.restored_at = following[is_preemption]

    @cached_property
    def first_to_start(self) -> Array:
        """The samples of each request, with the one that gave its first token first."""
        return np.lexsort((self.prefilled, self.request))

    @cached_property
    def last_to_finish(self) -> Array:
        return np.lexsort((-self.finished, self.request))


class TrialSteps:
    def __init__(self, trial: Trial, record: RunRecord) -> None:
        assert trial.steps and trial.events is not None
        self.steps, self.samples = trial.steps, _Samples(trial.events)
        self._waits_to_send = record.blocking and trial.load == Load.OPEN
        self._is_in_every_step = record.setting("pipeline_parallel_size") in (None, 1)  # a running request
        core = self.steps["core"]
        self.cores = {number: self.steps.only(core == number) for number in np.unique(core)}
        self._timelines = {number: CoreTimeline(own) for number, own in self.cores.items()}

    def are_whole(self, served: Requests) -> bool:
        """Not if a core went unrecorded, or ran a whole ring ahead of the launch."""
        samples = self.samples
        is_known = np.isfinite(samples.reached + samples.scheduled + samples.prefilled)
        is_known &= np.isin(samples.core, list(self.cores))
        is_unbroken = all((np.diff(own["step"]) == 1).all() for own in self.cores.values())
        return is_unbroken and bool(np.isin(served.request, samples.request[is_known]).all())

    def split(self, served: Requests, to_first_token: bool = False) -> Split:
        """Until each one's first token, or its last. Of several samples, the one that gave that token counts."""
        samples, count = self.samples, len(served)
        order = samples.first_to_start if to_first_token else samples.last_to_finish
        chosen = order[samples.request.searchsorted(served.request)]
        shapes = (count,), (len(step_summary.PLACES), len(step_summary.ACTIVITIES), count), *[(count,)] * 4
        whole = Split(*map(np.zeros, shapes))
        for number, timeline in self._timelines.items():
            own = samples.core[chosen] == number
            for array, part in zip(whole, self._split(timeline, served[own], chosen[own], to_first_token), strict=True):
                array[..., own] = part
        return whole

    def _split(self, core: CoreTimeline, served: Requests, chosen: Array, to_first_token: bool) -> Split:
        samples, freed = self.samples, served.due_s + served.held_s
        arrived = served.first_s if to_first_token else served.end_s
        left = (samples.prefilled if to_first_token else samples.finished)[chosen]
        left = np.minimum(np.minimum(left, self._last_step_end(core, served, chosen, arrived)), arrived)
        reached, scheduled, prefilled = (
            np.minimum(times[chosen], left) for times in (samples.reached, samples.scheduled, samples.prefilled)
        )
        queued = core.during(reached, scheduled)
        if self._waits_to_send:  # for the step in progress, as it would have in the queue
            step = (core.starts.searchsorted(freed, "right") - 1).clip(min=0)
            step_end = np.where(core.starts[step] <= freed, core.ends[step], freed)
            queued += core.during(freed, np.maximum(freed, np.fmin(step_end, served.sent_s)))
        queued[IDLE] += served.held_s
        lost_early = self._preempted(core, chosen, scheduled, prefilled)
        lost_late = self._preempted(core, chosen, prefilled, left)
        early, late = core.during(scheduled, prefilled) - lost_early, core.during(prefilled, left) - lost_late
        own_share = (samples.prefill_tokens[chosen] / early[_PREFILL_TOKENS].clip(min=1)).clip(max=1)
        behind_early_s = early[_FOR_PREFILL] * (1 - own_share)
        core_s = np.array([queued, early + late, lost_early + lost_late])[:, : IDLE + 1]
        return Split(
            front_end_s=arrived - served.due_s - core_s.sum(axis=(0, 1)),
            core_s=core_s,
            held_s=served.held_s,
            prefill_s=early[IN_MODEL].sum(axis=0) - behind_early_s,
            decode_s=late[IN_MODEL].sum(axis=0) - late[_FOR_PREFILL],
            behind_prefill_s=behind_early_s + late[_FOR_PREFILL],
        )

    def _last_step_end(self, core: CoreTimeline, served: Requests, chosen: Array, arrived: Array) -> Array:
        """At the latest. The core goes on with a request until it hears that the front end has found a stop string."""
        steps = core.ends.searchsorted(arrived + _ROUNDING_S, "right") - 1
        has_stopped = served.output_tokens < np.fmax(served.max_output_tokens, served.planned_output_tokens)
        is_counted = has_stopped & ~np.isin(chosen, self.samples.preempted) & self._is_in_every_step
        first = core.ends.searchsorted(self.samples.prefilled[chosen] - _ROUNDING_S)
        by_count = first + (served.output_tokens - served.samples).clip(min=0)
        return core.ends[np.where(is_counted, np.minimum(steps, by_count), steps).clip(min=0).astype(int)]

    def _preempted(self, core: CoreTimeline, chosen: Array, since: Array, until: Array) -> Array:
        """As `during`, over the preemptions of each sample within its span."""
        samples, totals = self.samples, np.zeros((_PREFILL_TOKENS + 1, len(chosen)))
        own = np.isin(samples.preempted, chosen)
        order = np.argsort(chosen)
        places = order[chosen.searchsorted(samples.preempted[own], sorter=order)]
        spans = (times[own].clip(since[places], until[places]) for times in (samples.preempted_at, samples.restored_at))
        np.add.at(totals.T, places, core.during(*spans).T)
        return totals
