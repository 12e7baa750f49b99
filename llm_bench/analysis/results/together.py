"""Results that do not come from one folder: those of a baseline file, and those of several experiments together."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from llm_bench.analysis.findings.launch import CheckRow
from llm_bench.analysis.metrics.figure import WHOLE
from llm_bench.analysis.results.cell import without_needless_partial_rows
from llm_bench.analysis.results.names import CaseName, names_of
from llm_bench.analysis.results.results import Results, checks_table, read
from llm_bench.analysis.results.tables import BREAKDOWNS
from llm_bench.errors import UsageError
from llm_bench.store.baseline import read_baseline

_FIGURE_COLUMNS = ["point", "metric", "stat", "unit", "method", "note"]


def read_folder_or_baseline(path: str | Path) -> Results:
    """A baseline has what a comparison needs, but no `summary` and no `metrics`."""
    if not Path(path).is_file():
        return read(path)
    baseline, records = read_baseline(Path(path))
    launches = [(run_id, record.keys.repeat, record.variant_id) for run_id, record in records.items()]
    rows = [
        (*launches[place], *(getattr(figure, name) for name in _FIGURE_COLUMNS), *WHOLE, value)
        for figure in baseline.figures
        for place, value in figure.values.items()
    ]
    table = pd.DataFrame(rows, columns=["run_id", "repeat", "variant_id", *_FIGURE_COLUMNS, *BREAKDOWNS, "value"])
    runs = [(run_id, record.status.value, record.error) for run_id, record in records.items()]
    runs += [(lost.run_id, lost.status.value, lost.error) for lost in baseline.lost]
    checks = [CheckRow(row.run_id, None, row.check, row.severity, row.detail) for row in baseline.checks]
    return Results(
        output_dir=Path(path),
        summary=pd.DataFrame(),
        metrics=pd.DataFrame(),
        runs=pd.DataFrame(runs, columns=["run_id", "status", "error"]),
        checks=checks_table(checks),
        launches=without_needless_partial_rows(table.astype({"value": float})),
        infos={run_id: record.as_dict() for run_id, record in records.items()},
        sketches=[],
        records=records,
        check_rows=checks,
        names=names_of(records.values()),
    )


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them all apart."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    for count in range(1, max(map(len, parts))):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(set(parts)):
            return names
    return [os.path.abspath(path) for path in paths]


def read_together(folders: Sequence[str | Path], output_dir: Path) -> Results:
    """Nothing is pooled: each `run_id`, `variant_id` and label starts with the name of its experiment."""
    paths = [Path(folder) for folder in folders]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("a folder is given twice")
    parts = {name: read(path) for name, path in zip(short_names(paths), paths, strict=True)}
    same_series = len({name.series for part in parts.values() for name in part.names.values()}) == 1
    own = [_as_part(name, part, same_series) for name, part in parts.items()]

    def table(name: str) -> pd.DataFrame:
        return pd.concat([getattr(part, name) for part in own], ignore_index=True)

    return Results(
        output_dir=output_dir,
        summary=table("summary"),
        metrics=table("metrics"),
        runs=table("runs"),
        checks=table("checks"),
        launches=table("launches"),
        over_time=table("over_time"),
        infos={run_id: info for part in own for run_id, info in part.infos.items()},
        sketches=[sketch for part in own for sketch in part.sketches],
        records={run_id: record for part in own for run_id, record in part.records.items()},
        rounds={run_id: rounds for part in own for run_id, rounds in part.rounds.items()},
        check_rows=[row for part in own for row in part.check_rows],
        names={variant: name for part in own for variant, name in part.names.items()},
        probes=[probe for part in own for probe in part.probes],
        agreements=[each for part in own for each in part.agreements],
        parts=dict(zip(parts, own, strict=True)),
        load_requests=lambda: pd.concat([part.requests for part in own], ignore_index=True),
    )


def _as_part(experiment: str, results: Results, same_series: bool) -> Results:
    def own(id: str) -> str:
        return f"{experiment}/{id}"

    def named(name: CaseName) -> CaseName:
        label = experiment if same_series and len(results.names) == 1 else f"{experiment}: {name.label}"
        return CaseName(label, experiment if same_series else f"{experiment}: {name.series}")

    names = {own(variant): named(name) for variant, name in results.names.items()}
    labels = {name.label: named(name).label for name in results.names.values()}
    records = {own(run_id): copy.copy(record) for run_id, record in results.records.items()}
    for record in records.values():
        record.variant_id = own(record.variant_id)
    return dataclasses.replace(
        results,
        **{
            name: _relabelled(getattr(results, name), experiment, labels)
            for name in ("summary", "metrics", "runs", "checks", "launches", "over_time")
        },
        infos={own(run_id): info for run_id, info in results.infos.items()},
        sketches=[dataclasses.replace(sketch, variant_id=own(sketch.variant_id)) for sketch in results.sketches],
        records=records,
        rounds={own(run_id): rounds for run_id, rounds in results.rounds.items()},
        check_rows=[row._replace(run_id=own(row.run_id)) for row in results.check_rows],
        names=names,
        probes=[probe._replace(run_id=own(probe.run_id)) for probe in results.probes],
        agreements=[
            dataclasses.replace(each, run_id=own(each.run_id), base_id=own(each.base_id)) for each in results.agreements
        ],
        load_requests=lambda: _relabelled(results.requests, experiment, labels),
    )


def _relabelled(table: pd.DataFrame, experiment: str, labels: Mapping[str, str]) -> pd.DataFrame:
    table = table.copy()
    for column in {"run_id", "variant_id"} & set(table):
        table[column] = table[column].map(lambda id: f"{experiment}/{id}", na_action="ignore")
    if "label" in table:
        table["label"] = table["label"].map(lambda label: labels.get(label, label))
    table.insert(0, "experiment", experiment)
    return table
