"""baseline.json: each launch's record, figures, findings and work in one small file, which stands for its folder."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from llm_bench.errors import UsageError
from llm_bench.records import Finding, Flag, Point, Severity
from llm_bench.store import layout, older_formats
from llm_bench.store.run_record import Damaged, RunRecord, RunStatus, record_from
from llm_bench.store.step_summary import StepSummary
from llm_bench.store.text_files import write_atomically

FORMAT = 2
_MARK = b'"llm_bench_baseline"'
_FURTHEST_MARK = 1 << 24  # bytes. It comes first, unless a formatter has sorted the keys.
_ID = "launch"
_HASHED_FILES = (layout.RECORD, layout.TRIALS, layout.FACTS, layout.FINDINGS)


class StoredFigure(msgspec.Struct, array_like=True, omit_defaults=True):
    """One figure of one case. Launches that give it another method or note have an entry of their own."""

    point: str
    metric: str
    stat: str
    unit: str
    method: str
    note: str
    values: dict[int, float | None]  # by the launch's place in `records`
    flags: Annotated[int, msgspec.Meta(ge=0, le=sum(Flag))]
    bands: dict[int, tuple[float, float]] = {}  # of a forecast


_Amount = Annotated[float, msgspec.Meta(ge=0, le=1e18)]
_Tokens = Annotated[tuple[_Amount | None, ...], msgspec.Meta(min_length=4, max_length=4)]


class StoredWork(msgspec.Struct, array_like=True):
    """What one launch did at one point. The analysis's `Work` explains the fields."""

    launch: int  # its place in `records`
    point: str
    served: Annotated[int, msgspec.Meta(ge=0)]
    failed: Annotated[int, msgspec.Meta(ge=0)]
    cached: _Amount
    prompts: _Tokens
    replies: _Tokens


class StoredSteps(msgspec.Struct, array_like=True):
    launch: int
    point: str
    summary: StepSummary


class StoredCheck(msgspec.Struct, array_like=True):
    run_id: str
    check: str
    severity: Severity
    detail: str


class LostLaunch(msgspec.Struct, array_like=True):
    run_id: str
    status: RunStatus
    error: str | None


class Baseline(msgspec.Struct, kw_only=True, dict=True):
    format: int = msgspec.field(default=FORMAT, name="llm_bench_baseline")
    name: str  # of the experiment's folder
    analysed_by: str  # a digest of the code that computed it
    raw: str  # a digest of the raw files that it was computed from
    records: list[dict[str, Any]]  # each has only the keys in which it differs from the one before.
    lost: list[LostLaunch]
    checks: list[StoredCheck]
    work: list[StoredWork]
    figures: list[StoredFigure]
    steps: list[StoredSteps] = []

    @cached_property
    def whole_records(self) -> dict[str, RunRecord]:
        """Raises Damaged."""
        records = {}
        content: dict[str, Any] = {}
        for changed in self.records:
            content = content | changed
            run_id = content.pop(_ID)
            records[run_id] = record_from(content | {"config": content["config"] | {"repeat": content["repeat"]}})
        return records

    def write(self, path: Path) -> None:
        """With a line for each record and figure, so that a repository's diffs can be read."""
        parts = []
        for key, value in msgspec.to_builtins(self, str_keys=True).items():
            text = "[\n" + ",\n".join(map(_json, value)) + "\n]" if isinstance(value, list) else _json(value)
            parts.append(f'"{key}":{text}')
        write_atomically(path, "{" + ",\n".join(parts) + "}\n")


def _json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def packed_records(records: dict[str, RunRecord]) -> list[dict[str, Any]]:
    packed = []
    before: dict[str, Any] = {}
    for run_id, record in records.items():
        content = record.as_dict()
        content["repeat"] = record.keys.repeat
        content["config"] = {key: value for key, value in content["config"].items() if key != "repeat"}
        for key in ("sizes", *record.extra):
            content.pop(key, None)
        content = dict.fromkeys(before) | content  # a key that this launch lacks must not be inherited
        changed = {key: value for key, value in content.items() if key not in before or before[key] != value}
        packed.append({_ID: run_id} | changed)
        before = content
    return packed


def raw_digest(experiment: Path) -> str:
    """It covers the short raw files whole, and the others by their sizes."""
    digest = hashlib.sha256()
    with contextlib.suppress(OSError):
        digest.update((experiment / layout.MANIFEST).read_bytes())
    for run_id in layout.stored_run_ids(experiment):
        with contextlib.suppress(OSError), os.scandir(layout.run_folder(experiment, run_id)) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if entry.name in _HASHED_FILES:
                    digest.update(Path(entry.path).read_bytes())
                elif entry.name in layout.COLUMNS:
                    digest.update(b"%d," % entry.stat().st_size)
    return digest.hexdigest()[:16]


def is_baseline(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return _MARK in file.read(_FURTHEST_MARK)
    return False


def read_baseline(path: Path) -> Baseline:
    """Its records are checked like a run.json."""
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or not isinstance(version := content.get("llm_bench_baseline"), int):
            raise UsageError(f"{path} is not a baseline. Give an experiment's folder, or its {layout.BASELINE}.")
        if version > FORMAT:
            raise UsageError(f"{path} was written by a newer llm-bench (baseline format {version}). Upgrade to use it.")
        if version == 1:
            content = older_formats.baseline_with_flags(content)
        baseline = msgspec.convert(content, Baseline, str_keys=True)
        _check(baseline)
        if version == 1:
            _add_work(baseline)
        return baseline
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError, Damaged) as error:
        raise UsageError(f"{path} is not a whole baseline: {error}") from None


def _check(baseline: Baseline) -> None:
    first = next(iter(baseline.records), None)
    if first is not None and not {"config", "repeat"} <= first.keys():
        raise ValueError("its first record has no config")
    if not all(isinstance(record.get("config", {}), dict) for record in baseline.records):
        raise ValueError("a record has no config")
    run_ids = [record.get(_ID) for record in baseline.records]
    if not all(isinstance(run_id, str) for run_id in run_ids) or len(set(run_ids)) < len(run_ids):
        raise ValueError("a record has no launch of its own")
    of_launches: list[StoredWork | StoredSteps] = [*baseline.work, *baseline.steps]
    for text in {figure.point for figure in baseline.figures} | {each.point for each in of_launches}:
        if not isinstance(json.loads(text), dict):
            raise ValueError(f"the point {text[:60]} is not a JSON object")
    places = {place for figure in baseline.figures for place in figure.values} | {each.launch for each in of_launches}
    if not places <= set(range(len(baseline.whole_records))):
        raise ValueError("a figure belongs to a launch that has no record")
    for figure in baseline.figures:
        if odd := [value for value in figure.values.values() if value is not None and not math.isfinite(value)]:
            raise ValueError(f"{figure.metric} has the value {odd[0]}")


def _add_work(baseline: Baseline) -> None:
    """To one of format 1, as far as its figures and findings tell."""
    values: dict[tuple[int, str], dict[str, float]] = {}
    for figure in baseline.figures:
        for place, value in figure.values.items():
            own = values.setdefault((place, Point.from_json(figure.point).of_result.json), {})
            if value is not None:
                own[figure.metric] = own.get(figure.metric, 0) + value
    for place, (run_id, record) in enumerate(baseline.whole_records.items()):
        findings = [Finding(row.check, row.severity, row.detail) for row in baseline.checks if row.run_id == run_id]
        older_formats.complete(record, findings)
        baseline.work += [
            StoredWork(place, point, *older_formats.work_in(own, record, findings))
            for (launch, point), own in values.items()
            if launch == place and "requests_ok" in own
        ]
    baseline.figures = [figure for figure in baseline.figures if not Point.from_json(figure.point).is_probe]
