"""The time, energy and cost of a whole job: the engine's start, and then its work."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

from llm_bench.analysis import catalog, energy
from llm_bench.analysis.figures import Breakdown, Figure
from llm_bench.analysis.metrics import PAUSED
from llm_bench.records import JOULES_PER_KWH, Finding, Sized, TrialKind
from llm_bench.store.run_record import RunRecord
from llm_bench.store.stored import Run, Trial

_ALREADY_RUNNING = "the server was already running"
_UNLIKE_BYTES, _UNLIKE_SHARE = 64 << 20, 0.1


def of_job(run: Run, work: Trial) -> Iterator[Figure]:
    load = next((trial for trial in run.trials if trial.kind == TrialKind.LOAD), None)
    phases = {"load": load, "work": work} if load else {"work": work}
    if not load:
        yield Figure(catalog.JOB_TIME, note=_ALREADY_RUNNING, part=Breakdown(phase="load"))
    for phase, trials in {"": list(phases.values()), **{name: [trial] for name, trial in phases.items()}}.items():
        for figure in _of_phase(run, trials, Breakdown(phase=phase)):
            if phase != "load":
                figure.is_of_survivors = not work.ok.all()
                if work.is_partial or work.paused_s is not None:
                    figure.amount, figure.note = None, "the job did not finish" if work.is_partial else PAUSED
            if not (load or phase) and figure.amount is not None:
                figure.method = "work_only"
            yield figure


def _of_phase(run: Run, trials: list[Trial], part: Breakdown) -> Iterator[Figure]:
    yield Figure(catalog.JOB_TIME, sum(trial.length_s for trial in trials), part=part)
    meters = run.record.keys.meters
    if not meters.energy:
        return
    joules = energy.total(run, [(trial.start, trial.end) for trial in trials], part)
    yield dataclasses.replace(joules, metric=catalog.JOB_ENERGY)
    if meters.price_per_kwh is None:
        yield Figure(catalog.JOB_COST, note="it needs meters.price_per_kwh", part=part)
    else:
        cost = None if joules.amount is None else joules.amount * meters.price_per_kwh / JOULES_PER_KWH
        yield dataclasses.replace(joules, metric=catalog.JOB_COST, amount=cost)


def colder_starts(records: Mapping[str, RunRecord]) -> Iterator[tuple[str, Sized]]:
    """A job drops its weights from the disk's cache, but a launch may also have had to read vLLM itself."""
    by_model: dict[str, dict[str, int]] = defaultdict(dict)
    for run_id, record in records.items():
        if record.is_job and record.load_read_bytes is not None:
            model = record.model, record.no_weights, record.config["scenario"].get("cold_caches")
            by_model[str(model)][run_id] = record.load_read_bytes
    for read_bytes in by_model.values():
        least = min(read_bytes.values())
        for run_id, size in read_bytes.items():
            if size - least > max(_UNLIKE_BYTES, _UNLIKE_SHARE * least):
                mib = (size - least) >> 20
                detail = f"the start read {mib:,} MiB more from the disk than another, which lengthens its job_time"
                yield run_id, Finding("cold_disk", "warning", detail).sized(mib)
