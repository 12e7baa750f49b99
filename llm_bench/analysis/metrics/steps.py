"""The figures that come from an engine's steps, or from a server's own totals, and each point's `StepSummary`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from llm_bench.analysis.metrics import catalog
from llm_bench.analysis.metrics.figure import Figure, distribution, with_repeats_counted
from llm_bench.analysis.metrics.latency_parts import Split, TrialSteps
from llm_bench.analysis.metrics.resources import increase
from llm_bench.records import Load, Metric, Pooling
from llm_bench.store.run_record import RunRecord
from llm_bench.store.step_summary import ShapeTimes, StepSummary, Stretch
from llm_bench.store.stored import Array, Recorded, Requests, Run, Trial

_NO_STEPS = "the backend recorded no steps"
_NOT_WHOLE = "not all of the engine's steps were recorded"
_SERVERS_OWN = "by the server's own count, in which a wait for the step in progress belongs to the front end"
_NOT_ONLY_OURS = "the server's totals count other requests than those of the trial"
_ONE_TOKEN = "no reply had a second token"
_ONLY_MEANS = (catalog.QUEUE_TIME, catalog.PREFILL_TIME, catalog.DECODE_TIME)
TAIL = "tail "  # before the name of a stretch of the slowest requests
_TAIL_SHARE = 0.05
_REQUESTS_AT_ONCE = 100_000
_MOST_SHAPES = 64  # of the steps that prefill, and of the others
_NOTABLY_CORE_BOUND = 0.05


def trial_steps(trial: Trial, record: RunRecord) -> TrialSteps | None:
    """None unless it has all that its served requests went through."""
    steps = TrialSteps(trial, record) if trial.steps else None
    return steps if steps and steps.are_whole(timed_requests(trial)) else None


def timed_requests(trial: Trial) -> Requests:
    """Those that have latencies."""
    served = trial.measured.served.requests
    return served[~served.stalled & ~np.isnan(served.first_s)]


def without_steps(run: Run) -> Iterator[Figure]:
    """For a point that has none of these figures."""
    note = _NOT_WHOLE if any(trial.steps for trial in run.trials) else _NO_STEPS
    for metric in (catalog.QUEUE_TIME, catalog.FRONT_END_TIME, catalog.STEP_GAP):
        yield Figure(metric, n=0, note=note, known_stats={"mean": None})


def scraped_figures(run: Run, trial: Trial) -> Iterator[Figure]:
    """A server's totals cover whatever finished while the trial ran, and so its lead-in and lead-out too."""
    requests, served = trial.requests, trial.served.requests
    if not len(served) or not any(meter == "requests_finished" for meter, _ in run.series):
        return
    span = requests.due_s.min(), requests.end_s.max()

    def total(name: str) -> float:
        counts = [increase(series, *span) for (meter, _), series in run.series.items() if meter == name]
        return float(np.array(counts or [None], float).sum())

    count, totals = total("requests_finished"), {metric: total(metric.name) for metric in _ONLY_MEANS}
    is_ours = count == served.samples.sum() and all(seconds >= 0 for seconds in totals.values())
    outside_s = (served.end_s - served.due_s - served.held_s) @ served.samples - sum(totals.values())
    totals[catalog.QUEUE_TIME] += served.held_s @ served.samples
    if (served.samples == 1).all():  # a request lasts as long as its slowest sample, which the totals do not tell
        totals[catalog.FRONT_END_TIME] = max(0.0, outside_s)
    for metric, seconds in totals.items():
        amount, note = (seconds, _SERVERS_OWN) if is_ours else (None, _NOT_ONLY_OURS)
        yield Figure(catalog.as_mean(metric), amount, over=count, method="scraped", note=note)


class PointSteps:
    """Gathers the trials of one point."""

    def __init__(self) -> None:
        self.is_whole = True
        self._sums: dict[str, Array] = defaultdict(lambda: np.zeros(1))  # of each stretch, with their count last
        self._shapes: dict[int, Array] = defaultdict(lambda: np.zeros(3))  # steps, and their model's and gaps' time
        self._totals: dict[str, float] = defaultdict(float)
        self._peaks = np.zeros(3)
        self._is_open_loop = False

    def figures(self, trial: Trial, record: RunRecord) -> list[Figure]:
        """Those of one more measured trial."""
        served, steps = timed_requests(trial), trial_steps(trial, record)
        if steps is None:
            self.is_whole &= not len(served)
            return []
        during = steps.steps["start_us"] / 1e6
        own = steps.steps.only((during >= trial.start) & (during <= trial.end))
        self._add_steps(own)
        self._add_requests(steps, trial)
        if trial.stopped or not len(served):
            return []
        figures = [*self._split(steps, served, trial), _step_gap(own)]
        for figure in figures:
            figure.is_of_survivors = bool((~trial.measured.ok & (trial.measured.requests.status != "cancelled")).any())
        return figures

    def _split(self, steps: TrialSteps, served: Requests, trial: Trial) -> Iterator[Figure]:
        later_tokens = served.output_tokens / served.samples - 1
        per_token = np.where(later_tokens > 0, 1 / later_tokens.clip(min=1e-9), 0.0)
        ttft_s, e2e_s = served.first_s - served.due_s, served.end_s - served.due_s
        # For each stretch, how much each request's way to its first token and to its last counts, and if it does.
        weights = {
            catalog.TTFT.name: (1.0, 0.0, ttft_s),
            catalog.E2E_LATENCY.name: (0.0, 1.0, e2e_s),
            catalog.TPOT.name: (-per_token, per_token, np.where(per_token > 0, (e2e_s - ttft_s) * per_token, np.nan)),
        }
        chosen: dict[str, tuple[Array, Array, Array]] = {}
        for name, (first, last, latency_s) in weights.items():
            if (has := ~np.isnan(latency_s)).any():
                is_slow = latency_s >= np.quantile(latency_s[has], 1 - _TAIL_SHARE)
                chosen[name] = first * has, last * has, has
                chosen[TAIL + name] = first * is_slow, last * is_slow, is_slow
        if trial.load == Load.BATCH and not trial.is_partial:  # a batch waits for its slowest request
            first, last = (np.arange(len(served)) == times.argmax() for times in (served.first_s, served.end_s))
            chosen[catalog.PREFILL_LATENCY.name] = 1.0 * first, 0.0 * last, first
            chosen[catalog.DECODE_LATENCY.name] = -1.0 * first, 1.0 * last, last
            chosen[catalog.OUTPUT_THROUGHPUT.name] = 0.0 * first, 1.0 * last, last
        parts_s: dict[str, list[Array]] = defaultdict(list)
        overheads_s = np.zeros(3)
        for start in range(0, len(served), _REQUESTS_AT_ONCE):
            rows = slice(start, start + _REQUESTS_AT_ONCE)
            some = served[rows].kept()
            to_first, to_last = steps.split(some, to_first_token=True), steps.split(some)
            cells = _cells(to_first), _cells(to_last)
            for name, (first, last, counted) in chosen.items():
                sums = cells[0] @ first[rows] + cells[1] @ last[rows]
                self._sums[name] = self._sums[name] + np.append(sums, counted[rows].sum())
            for name, seconds in to_last.parts_s.items():
                is_kept = catalog.BY_NAME[name].pooling == Pooling.DISTRIBUTION
                parts_s[name].append(seconds.clip(min=0) if is_kept else seconds.clip(min=0).sum(keepdims=True))
            early_s, whole_s = to_first.overhead_s, to_last.overhead_s
            overheads_s += early_s.sum(), (whole_s - early_s) @ per_token[rows], whole_s.sum()
        yield from (_part(catalog.BY_NAME[name], np.concatenate(own), len(served)) for name, own in parts_s.items())
        first_s, further_s, whole_s = overheads_s.clip(min=0)
        yield Figure(catalog.TTFT_OVERHEAD, first_s, over=len(served))
        yield Figure(catalog.TPOT_OVERHEAD, further_s, over=(per_token > 0).sum(), why_empty=_ONE_TOKEN)
        yield Figure(catalog.OVERHEAD_SHARE, whole_s, over=e2e_s.sum())

    def _add_steps(self, steps: Recorded) -> None:
        if not len(steps):
            return
        requests = steps["prefill_requests"] + steps["decode_requests"]
        tokens, core_s = steps["prefill_tokens"] + steps["decode_tokens"], steps["core_s"]
        attention = steps["prefill_pairs"] + steps["decode_context"]
        # Shapes are alike within 9% in tokens, 19% in requests and 26% in attention.
        shapes = (_bin(attention, 3) * 256 + _bin(requests, 4)) * 256 + _bin(tokens, 8)
        distinct, of_shape = np.unique(2 * shapes + (steps["prefill_tokens"] > 0), return_inverse=True)
        amounts = None, steps["model_s"] - core_s, np.nan_to_num(steps["gap_s"]) + core_s
        for shape, *sums in zip(distinct.tolist(), *(np.bincount(of_shape, each) for each in amounts), strict=True):
            self._shapes[shape] += sums
        for name, amount in {"steps": len(steps), "core_bound": (core_s > 0).sum(), "seats": requests.sum()}.items():
            self._totals[name] += amount
        self._peaks = np.maximum(self._peaks, [steps["running"].max(), tokens.max(), steps["kv_cache_usage"].max()])

    def _add_requests(self, steps: TrialSteps, trial: Trial) -> None:
        samples = steps.samples
        own = np.isin(samples.request, timed_requests(trial).request) & np.isfinite(samples.prefill_tokens)
        self._is_open_loop |= trial.load == Load.OPEN
        self._totals["samples"] += own.sum()
        self._totals["preemptions"] += own[samples.preempted].sum()
        self._totals["prompt_tokens"] += samples.prompt_tokens[own].sum()
        self._totals["prefill_tokens"] += samples.prefill_tokens[own].sum()

    def summary(self, with_stretches: bool) -> StepSummary | None:
        """It keeps the shapes that took the most time."""
        totals = self._totals
        if not (self.is_whole and totals["steps"] and totals["samples"]):
            return None
        means = {name: [*map(_short, sums[:-1] / sums[-1])] for name, sums in self._sums.items() if with_stretches}
        by_time = sorted(self._shapes, key=lambda shape: -self._shapes[shape][1:].sum())
        kept = [shape for odd in (0, 1) for shape in [each for each in by_time if each % 2 == odd][:_MOST_SHAPES]]
        most_running, most_tokens, most_usage = self._peaks.tolist()
        return StepSummary(
            stretches={name: Stretch(cells[0], cells[1:]) for name, cells in means.items()},
            shapes=[_shape_times(shape, *self._shapes[shape]) for shape in kept],
            is_open_loop=self._is_open_loop,
            core_bound=_short(totals["core_bound"] / totals["steps"]),
            mean_requests=_short(totals["seats"] / totals["steps"]),
            most_running=most_running,
            most_tokens=most_tokens,
            most_kv_cache_usage=most_usage,
            preemptions=_short(totals["preemptions"] / totals["samples"]),
            computed=_short(totals["prefill_tokens"] / totals["prompt_tokens"]),
        )


def _shape_times(shape: int, steps: float, model_s: float, gap_s: float) -> ShapeTimes:
    return ShapeTimes(shape, int(steps), _short(model_s / steps), _short(gap_s / steps))


def _bin(values: Array, per_doubling: int) -> Array:
    return (per_doubling * np.log2(1 + values)).round().astype(int)


def _short(value: float) -> float:
    return float(f"{round(value, 9):.5g}")


def _cells(split: Split) -> Array:
    """Those of a `Stretch`, with a column for each request."""
    return np.vstack([split.front_end_s, split.core_s.reshape(-1, len(split.front_end_s))])


def _part(metric: Metric, seconds: Array, requests: int) -> Figure:
    if metric.pooling == Pooling.DISTRIBUTION:
        return distribution(metric, seconds)
    return Figure(metric, seconds.sum(), over=requests)


def _step_gap(steps: Recorded) -> Figure:
    figure = distribution(catalog.STEP_GAP, steps["gap_s"] + steps["core_s"], "no request waited for a further step")
    if figure.n and (steps["core_s"] > 0).mean() > _NOTABLY_CORE_BOUND:
        figure.note = "at most: the device outran the core, whose work on a step then counts in full"
    return with_repeats_counted(figure)
