"""Packs launches' results into a baseline, and unpacks them. It keeps their overall figures, findings and work.

A baseline is meant to be committed, so the names of machines and their paths are taken out.
"""

from __future__ import annotations

import functools
import hashlib
import math
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics.figure import WHOLE
from llm_bench.analysis.metrics.selection import metric_named
from llm_bench.analysis.results.launch import FigureKey, LaunchResult
from llm_bench.analysis.results.work import Tokens, Work
from llm_bench.config.options import each, flatten
from llm_bench.config.secrets import marked
from llm_bench.host.machine import names_a_place
from llm_bench.records import Flag, Point
from llm_bench.store.baseline import (
    Baseline,
    LostLaunch,
    StoredCheck,
    StoredFigure,
    StoredSteps,
    StoredWork,
    packed_records,
    raw_digest,
)
from llm_bench.store.experiment import LaunchOutcome
from llm_bench.store.layout import run_folder
from llm_bench.store.run_record import LOG_FOLLOWS, Damaged, RunRecord, read_record

_PACKAGE = Path(__file__).parents[2]
_PATH_KEYS = ("workload.path", "backend.python", "scenario.adapters", "scenario.checkpoint", "output_dir")
_OUR_WORDS = ("_target_", "name", "serving_mode", "device")  # a machine may be called `server` or `cuda`
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?]")
_HOST_OF_URL = r"(?:(?<=://)|(?<=>@))(?:[\w.-]+|\[[\da-f:]+])(?![\w.:-]*@)"
_ADDRESS = r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
_REST_OF_PATH = r"""(?:\\ |[^\s"'`:;,()<>\[\]{}|&\\])*"""
_BEFORE_PATH = r"(?:file|unix)://|(?<= -\w)|(?<=\\n)|(?<![\w/.}\]*%])(?<!<path>)(?:~\w*|\.\.?)?"
_PATH = rf"(?:{_BEFORE_PATH})/(?!/|v\d+/|health\b|metrics\b)(?=[\w.]){_REST_OF_PATH}"
_QUOTED_PATH = r"""(?<=["'])/(?!v\d+/)(?:(?! -)[^"'\n;&|<>])+/[^\s"'/]*(?=["'])"""  # it may have spaces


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


def packed(name: str, raw: str, launches: Mapping[str, LaunchResult], lost: Mapping[str, LaunchOutcome]) -> Baseline:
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
                stored = figures.setdefault(alike, StoredFigure(*head, {}, own.flags.value))
                stored.values[place] = _rounded(own.value)
                if own.band:
                    stored.bands[place] = own.band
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
        steps=[
            StoredSteps(place, point.json, summary)
            for place, launch in enumerate(launches.values())
            for point, summary in launch.steps.items()
        ],
    )


def _with_names(record: RunRecord, folder: Path) -> RunRecord:
    """Beside its raw files, a baseline can name the machine and the paths again."""
    try:
        own = read_record(folder)
    except Damaged:
        return record
    names = {name: getattr(own, name) for name in ("case", "config", "settings", "environment", "hardware", "command")}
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
    for steps in baseline.steps:
        launches[steps.launch].steps[Point.from_json(steps.point)] = steps.summary
    for figure in baseline.figures:
        key = FigureKey(Point.from_json(figure.point), figure.metric, figure.stat)
        for place, value in figure.values.items():
            metric = metric_named(launches[place].record, figure.metric, figure.unit)
            launches[place].set(key, metric, value, figure.method, figure.note, Flag(figure.flags))
            launches[place].figures[key] = launches[place].figures[key]._replace(band=figure.bands.get(place))
    for row in baseline.checks:
        if row.run_id in by_id:
            by_id[row.run_id].checks.append(CheckRow(row.run_id, None, row.check, row.severity, row.detail))
    for launch in launches:
        launch.join_bounds()
    return by_id


def _paths_in(record: RunRecord) -> Iterator[str]:
    """Those that a pattern would miss, since they are relative or have spaces."""
    for key, value in flatten(record.config).items():
        for text in map(str, value if isinstance(value, list) else [value]):
            is_line = key == "backend.command" and (text == value or " -" in text)
            if "/" in text and not is_line and (key in _PATH_KEYS or text.startswith(("/", "~/", "./", "../"))):
                yield text


class Anonymiser:
    def __init__(self, records: Collection[RunRecord]) -> None:
        hosts = {name for record in records for name in (record.hardware.host, record.hardware.host.partition(".")[0])}
        urls = " ".join(str(url) for record in records for url in each(record.keys.backend.base_url))
        hosts.update(re.findall(_HOST_OF_URL, urls))
        paths = {path for record in records for path in _paths_in(record)}
        self._pattern = re.compile(
            rf"(?P<path>(?<![\w/])(?:{_any_of(paths)}){_REST_OF_PATH}|{_QUOTED_PATH}|{_PATH})|"
            rf"(?P<gpu>\b(?:GPU|MIG)-[\da-f][\da-f-]*\b)|"
            rf"(?P<host>{_HOST_OF_URL}|{_ADDRESS}|(?<![^\W_])(?:{_any_of(hosts)})(?![^\W_]))"
        )

    def text(self, text: str) -> str:
        return self._pattern.sub(_stand_in, text)

    def _tree(self, value: Any) -> Any:
        """What has changed is marked, so that a comparison still finds the same differences."""
        if isinstance(value, dict):
            return {
                key: inner if key.rpartition(".")[2] in _OUR_WORDS and str(inner).isidentifier() else self._tree(inner)
                for key, inner in value.items()
            }
        if isinstance(value, list):
            return list(map(self._tree, value))
        return marked(self.text(value), value) if isinstance(value, str) else value

    def record(self, record: RunRecord) -> RunRecord:
        """Without what no comparison reads."""
        variables = record.environment
        return msgspec.structs.replace(
            record,
            label=self._tree(record.label),
            case=self._tree(record.case),
            config=self._tree(record.config | {"output_dir": None}),
            settings=self._tree(record.settings),
            environment=variables
            and self._tree({name: variables[name] for name in variables if not names_a_place(name)}),
            hardware=msgspec.structs.replace(record.hardware, host=marked("<host>", record.hardware.host)),
            gpus=[msgspec.structs.replace(gpu, uuid="") for gpu in record.gpus],
            engine_gpus=[],
            command=None,
            absent_meters={meter: self.text(why) for meter, why in record.absent_meters.items()},
            error=record.error and self.text(record.cause),
        )


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def _stand_in(found: re.Match[str]) -> str:
    """A file keeps its own name."""
    if found.lastgroup == "path":
        end = re.search(r"(/[\w.+-]+\.[A-Za-z]\w*)?\.?$", found[0])
        return f"<path>{end[0] if end else ''}"
    return found[0] if _LOOPBACK.fullmatch(found[0]) else f"<{found.lastgroup}>"
