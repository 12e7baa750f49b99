"""Packs launches' results into a baseline, and unpacks them. It keeps their overall figures, findings and work."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics.figure import WHOLE
from llm_bench.analysis.metrics.selection import metric_named
from llm_bench.analysis.results.anonymous import Anonymiser
from llm_bench.analysis.results.launch import FigureKey, LaunchResult
from llm_bench.analysis.results.work import Tokens, Work
from llm_bench.records import Flag, Point
from llm_bench.store.baseline import (
    Baseline,
    LostLaunch,
    StoredCheck,
    StoredFigure,
    StoredWork,
    packed_records,
    raw_digest,
)
from llm_bench.store.experiment import Outcome
from llm_bench.store.layout import run_folder
from llm_bench.store.run_record import LOG_FOLLOWS, Damaged, RunRecord, read_record

_PACKAGE = Path(__file__).parents[2]


@functools.cache
def analysis_digest() -> str:
    """Of the code that computes figures. A correction changes it, whether or not the version changes too."""
    digest = hashlib.sha256()
    for path in sorted(path for name in ("analysis", "records", "store") for path in (_PACKAGE / name).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def is_current(baseline: Baseline, folder: Path) -> bool:
    return baseline.analysed_by == analysis_digest() and baseline.raw == raw_digest(folder)


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.10g}") if value is not None and math.isfinite(value) else None


def packed(name: str, raw: str, launches: Mapping[str, LaunchResult], lost: Mapping[str, Outcome]) -> Baseline:
    """The probes of a capacity search are left out, since no other launch has the same ones."""
    figures: dict[tuple[object, ...], StoredFigure] = {}
    checks: dict[tuple[str, str, str], StoredCheck] = {}
    work = []
    anonymiser = Anonymiser([launch.record for launch in launches.values()])
    public = functools.cache(lambda text: anonymiser.text(text.partition(LOG_FOLLOWS)[0]))
    for place, launch in enumerate(launches.values()):
        for key, own in launch.figures.items():
            if key.part == WHOLE and not key.point.is_probe:
                head = key.point.json, key.metric, key.stat, own.metric.unit, own.method, public(own.note)
                alike = launch.record.variant_id, *head, own.flags
                figures.setdefault(alike, StoredFigure(*head, {}, own.flags.value)).values[place] = _rounded(own.value)
        for row in launch.checks:
            kind = row.run_id, row.check, row.severity
            checks.setdefault(kind, StoredCheck(*kind, public(row.detail)))
        for point, done in launch.work.items():
            prompts, replies = (tuple(map(_rounded, each[1:])) for each in (done.prompts, done.replies))
            work.append(StoredWork(place, point.json, done.served, done.failed, done.cached, prompts, replies))
    return Baseline(
        name=public(name),
        analysed_by=analysis_digest(),
        raw=raw,
        records=packed_records({run_id: anonymiser.record(launch.record) for run_id, launch in launches.items()}),
        lost=[LostLaunch(run_id, status, error and public(error)) for run_id, (status, error) in lost.items()],
        checks=list(checks.values()),
        work=work,
        figures=list(figures.values()),
    )


def _with_names(record: RunRecord, folder: Path) -> RunRecord:
    """Beside its raw files, a baseline can name the machine and the paths again."""
    try:
        own = read_record(folder)
    except Damaged:
        return record
    names = {name: getattr(own, name) for name in ("case", "config", "settings", "environment", "hardware")}
    return msgspec.structs.replace(record, **names, label=record.label if record.set_apart else own.label)


def unpacked(baseline: Baseline, folder: Path | None = None) -> dict[str, LaunchResult]:
    by_id = {
        run_id: LaunchResult(run_id, _with_names(record, run_folder(folder, run_id)) if folder else record)
        for run_id, record in baseline.whole_records.items()
    }
    launches = list(by_id.values())
    for done in baseline.work:
        prompts, replies = (
            Tokens(done.served, *(math.nan if each is None else each for each in own))
            for own in (done.prompts, done.replies)
        )
        launches[done.launch].work[Point.from_json(done.point)] = Work(
            done.served, done.failed, done.cached, prompts, replies
        )
    for figure in baseline.figures:
        key = FigureKey(Point.from_json(figure.point), figure.metric, figure.stat)
        for place, value in figure.values.items():
            metric = metric_named(launches[place].record, figure.metric, figure.unit)
            launches[place].set(key, metric, value, figure.method, figure.note, Flag(figure.flags))
    for row in baseline.checks:
        if row.run_id in by_id:
            by_id[row.run_id].checks.append(CheckRow(row.run_id, None, row.check, row.severity, row.detail))
    for launch in launches:
        launch.join_bounds()
    return by_id
