"""Fits a step model to recorded steps, and finds how well it predicts those that it was not fitted to."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llm_bench.forecast.step_model import Delay, ModeCost, StepModel, StepShape, Terms
from llm_bench.records import TrialKind
from llm_bench.records.steps import Event
from llm_bench.store.stored import Array, Run, Trial

FEWEST_STEPS = 10  # of a kind. With fewer, that kind counts as not calibrated.
_FOLDS, _PASSES, _STRETCHES = 5, 6, 20
_STEPS_FOR_A_BEND = 8
_STALL = 3.0  # a step that takes so many times its usual time counts as only that long, as when a kernel is compiled
_LEAST_ERROR = 0.01
_MOST_STEPS = 200_000


class Steps(NamedTuple):
    """`shapes` has a column for each field of `StepShape`. Steps of one `stretch` ran at about the same time."""

    shapes: Array
    seconds: Array
    stretch: Array

    def only(self, mask: Array | slice) -> Steps:
        return Steps(*(each[mask] for each in self))

    @property
    def kinds(self) -> tuple[Steps, Steps]:
        """Those that only decode, and the others."""
        prefills = self.shapes[:, StepShape._fields.index("prefill_tokens")] > 0
        return self.only(~prefills), self.only(prefills)


class Fit(NamedTuple):
    model: StepModel
    step_error: float  # the median over the steps, as a share
    errors: tuple[float, float]  # for each kind, within which share 95% of the stretches' totals lie


def _weights(terms: Array, seconds: Array) -> Array:
    """Non-negative least squares on the relative error.

    Each error is relative to the prediction. Relative to the measurement, it would favour the steps that were quick.
    """
    from scipy.optimize import nnls

    scale = np.maximum(np.abs(terms).max(axis=0), 1e-12)
    terms, least_s = terms / scale, max(1e-3 * seconds.mean(), 1e-9)
    usual = np.maximum(seconds, least_s)
    for _ in range(_PASSES):
        relative = np.column_stack([terms, np.minimum(seconds, _STALL * usual)]) / usual[:, None]
        square = np.asarray(np.linalg.qr(relative, mode="r"))
        weights, _ = nnls(square[:, :-1], square[:, -1], maxiter=100 * terms.shape[1])
        usual = np.maximum(terms @ weights, least_s)
    return weights / scale


def _bends(tokens: Array) -> Array:
    """At each doubling that has enough steps on both sides."""
    bends = [tokens.min()]
    for bend in 2.0 ** np.arange(1, math.log2(tokens.max() / 1.5)):
        if min(((tokens > bends[-1]) & (tokens <= bend)).sum(), (tokens > 1.2 * bend).sum()) >= _STEPS_FOR_A_BEND:
            bends.append(bend)
    return np.array([*bends, max(tokens.max(), bends[-1] + 1)])


def _terms(steps: Steps) -> Terms:
    counts = StepShape(*steps.shapes.T)
    tokens = np.add(counts.prefill_tokens, counts.decode_requests)
    bends, least = _bends(tokens), steps.shapes.min(axis=0)
    pieces = (tokens[:, None] - bends[:-1]).clip(0, np.diff(bends))
    # A count that never varies must get no weight, so each is taken from its least.
    weights = _weights(np.column_stack([np.ones(len(tokens)), pieces, steps.shapes - least]), steps.seconds)
    slopes, each_s = weights[1 : len(bends)], weights[len(bends) :]
    seconds = weights[0] - each_s @ least + np.append(0, np.cumsum(slopes * np.diff(bends)))
    return Terms(*(tuple(each.tolist()) for each in (bends, seconds, each_s)))


def _predicted_s(terms: Terms, shapes: Array) -> Array:
    distinct, of_step = np.unique(shapes, axis=0, return_inverse=True)
    return np.array([terms.of(StepShape(*shape)) for shape in distinct.tolist()])[of_step].clip(min=1e-9)


def _held_out_s(steps: Steps) -> Array:
    """Each step's time by a model that has not seen its stretch."""
    stretches = np.unique(steps.stretch, return_inverse=True)[1]
    fold = (stretches if stretches.max() else np.arange(len(stretches))) % _FOLDS
    predicted_s = np.empty(len(fold))
    for each in np.unique(fold):
        predicted_s[fold == each] = _predicted_s(_terms(steps.only(fold != each)), steps.shapes[fold == each])
    return predicted_s


def _error_of_stretches(steps: Steps, predicted_s: Array) -> float:
    """Single steps' errors mostly cancel. Those of a whole stretch, such as a machine's drift, do not."""
    from scipy.special import stdtrit

    stretches = np.unique(steps.stretch, return_inverse=True)[1]
    real, predicted = (np.bincount(stretches, each) for each in (steps.seconds, predicted_s))
    deviation = math.sqrt(np.average(np.log(real / predicted) ** 2, weights=predicted))
    freedom = predicted.sum() ** 2 / (predicted**2).sum()
    return max(_LEAST_ERROR, math.expm1(min(stdtrit(freedom, 0.975) * deviation, math.log(100))))


def fit(steps: Steps, mode: ModeCost) -> Fit:
    """At least one kind has `FEWEST_STEPS`. The other then borrows its terms, and no figure may rest on them."""
    terms, errors, misses = [], [], []
    for kind in steps.kinds:
        if len(kind.seconds) >= FEWEST_STEPS:
            kind = kind.only(slice(None, None, math.ceil(len(kind.seconds) / _MOST_STEPS)))
            held_out_s = _held_out_s(kind)
            terms.append(_terms(kind))
            errors.append(_error_of_stretches(kind, held_out_s))
            misses.append(np.abs(held_out_s / kind.seconds - 1))
    return Fit(StepModel(terms[0], terms[-1], mode), float(np.median(np.concatenate(misses))), (errors[0], errors[-1]))


def in_stretches(shapes: Array, seconds: Array, trial: Array) -> Steps:
    """Each trial is a stretch, and a long one is several."""
    part = np.cumsum(seconds) // (seconds.sum() / _STRETCHES + 1e-9)
    is_long = np.bincount(trial, seconds)[trial] > 2 * seconds.sum() / _STRETCHES
    return Steps(shapes, seconds, trial * (_STRETCHES + 1) + np.where(is_long, part, 0).astype(int))


def usable_trials(runs: Sequence[Run]) -> list[Trial]:
    """A warm-up's steps are slower than any later ones."""
    kinds = TrialKind.MEASURE, TrialKind.CALIBRATION
    return [trial for run in runs for trial in run.trials if trial.kind in kinds and trial.steps]


def steps_of(trials: Sequence[Trial], overlaps: bool) -> Steps:
    """Where steps overlap, only the time between their ends adds up."""
    recorded = [trial.steps for trial in trials if trial.steps]
    shapes = np.concatenate([np.column_stack([steps[name] for name in StepShape._fields]) for steps in recorded])
    seconds = np.concatenate([steps["model_s"] + overlaps * np.nan_to_num(steps["gap_s"]) for steps in recorded])
    trial = np.repeat(np.arange(len(recorded)), [len(steps) for steps in recorded])
    return in_stretches(shapes.astype(float), seconds.clip(min=1e-6), trial)


def _delay(samples: Sequence[Array]) -> Delay:
    """Each sample's columns are requests, tokens and seconds."""
    known = np.concatenate(samples)
    known = known[known[:, -1] >= 0]
    if not len(known):
        return Delay()
    least = known[:, :-1].min(axis=0)
    base_s, *each_s = _weights(np.column_stack([np.ones(len(known)), known[:, :-1] - least]), known[:, -1]).tolist()
    return Delay(base_s - float(least @ each_s), *each_s)


def _event_times(trial: Trial, event: Event) -> Array:
    """For each served request, when the first core saw this of its first sample. Otherwise NaN."""
    assert trial.events
    events, wanted = trial.events, trial.served.requests.request
    own = (events["event"] == event) & (events["sample"] == 0) & (events["core"] == 0)
    times = dict(zip(events["request"][own][::-1].tolist(), (events["time_us"][own][::-1] / 1e6).tolist(), strict=True))
    return np.array([times.get(request, math.nan) for request in wanted.tolist()])


def _inbound(trial: Trial) -> Array:
    """Requests that fall due together pass through the front end one after the other."""
    served, reached = trial.served.requests, _event_times(trial, Event.REACHED)
    order = np.lexsort((reached, served.due_s))
    _, firsts, burst = np.unique(served.due_s[order], return_index=True, return_inverse=True)
    tokens = np.append(0, np.cumsum(np.nan_to_num(served.prompt_tokens[order])))
    began = np.minimum.reduceat(served.sent_s[order], firsts)[burst]
    ahead = np.arange(len(order)) - firsts[burst]
    rows = np.column_stack([ahead + 1, tokens[1:] - tokens[firsts[burst]], reached[order] - began])
    return rows[served.held_s[order] == 0]


def mode_cost(trials: Sequence[Trial], overlaps: bool) -> ModeCost:
    inbound, outbound, gaps = ([np.empty((0, 3))] for _ in range(3))
    for trial in trials:
        assert trial.steps
        steps, served = trial.steps.only(trial.steps["core"] == 0), trial.served.requests
        if not (len(steps) and len(served)):
            continue
        requests, ends = (
            steps["prefill_requests"] + steps["decode_requests"],
            steps["start_us"] / 1e6 + steps["model_s"],
        )
        inbound.append(_inbound(trial))
        for event, arrived in (Event.PREFILLED, served.first_s), (Event.FINISHED, served.end_s):
            left = _event_times(trial, event)
            step = ends.searchsorted(np.nan_to_num(left) - 1e-5).clip(max=len(ends) - 1)
            outbound.append(np.column_stack([requests[step], np.zeros(len(step)), arrived - left]))
        if not overlaps:
            gaps.append(np.column_stack([requests[:-1], steps["prefill_tokens"][:-1], steps["gap_s"][1:]]))
    return ModeCost(*map(_delay, (inbound, outbound, gaps)))
