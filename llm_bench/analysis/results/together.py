"""Several experiments as one set of results."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from llm_bench.analysis.names import CaseName
from llm_bench.analysis.results.results import Results, read
from llm_bench.config.secrets import printable
from llm_bench.errors import UsageError

_TABLES = ("summary", "metrics", "runs", "checks", "over_time")


def short_names(paths: Sequence[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them all apart."""
    parts = [Path(printable(os.path.abspath(path))).parts for path in paths]
    for count in range(1, max(map(len, parts))):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(set(parts)):
            return names
    return [str(Path(*each)) for each in parts]


def read_together(folders: Sequence[str | Path], output_dir: Path) -> Results:
    """Nothing is pooled: each `run_id`, `variant_id` and label starts with the name of its experiment."""
    paths = [Path(folder) for folder in folders]
    if len({path.resolve() for path in paths}) < len(paths):
        raise UsageError("a folder is given twice")
    parts = {name: read(path) for name, path in zip(short_names(paths), paths, strict=True)}
    same_series = len({name.series for part in parts.values() for name in part.names.values()}) == 1
    own = [_as_part(name, part, same_series) for name, part in parts.items()]

    whole = Results(
        output_dir,
        run_ids=[run_id for part in own for run_id in part.run_ids],
        launches={run_id: launch for part in own for run_id, launch in part.launches.items()},
        lost={run_id: outcome for part in own for run_id, outcome in part.lost.items()},
        check_rows=[row for part in own for row in part.check_rows],
        sketches=[sketch for part in own for sketch in part.sketches],
        probes=[probe for part in own for probe in part.probes],
        agreements=[each for part in own for each in part.agreements],
        load_requests=lambda: pd.concat([part.requests for part in own], ignore_index=True),
        parts=dict(zip(parts, own, strict=True)),
    )
    whole.names = {variant: name for part in own for variant, name in part.names.items()}
    for table in _TABLES:
        setattr(whole, table, pd.concat([getattr(part, table) for part in own], ignore_index=True))
    return whole


def _as_part(experiment: str, results: Results, same_series: bool) -> Results:
    def own(id: str) -> str:
        return f"{experiment}/{id}"

    def named(name: CaseName) -> CaseName:
        label = experiment if same_series and len(results.names) == 1 else f"{experiment}: {name.label}"
        return CaseName(label, experiment if same_series else f"{experiment}: {name.series}")

    labels = {name.label: named(name).label for name in results.names.values()}
    launches = {}
    for run_id, launch in results.launches.items():
        record = copy.copy(launch.record)
        record.variant_id = own(record.variant_id)
        launches[own(run_id)] = dataclasses.replace(launch, run_id=own(run_id), record=record)
    part = dataclasses.replace(
        results,
        run_ids=list(map(own, results.run_ids)),
        launches=launches,
        lost={own(run_id): outcome for run_id, outcome in results.lost.items()},
        check_rows=[row._replace(run_id=own(row.run_id)) for row in results.check_rows],
        sketches=[dataclasses.replace(sketch, variant_id=own(sketch.variant_id)) for sketch in results.sketches],
        probes=[probe._replace(run_id=own(probe.run_id)) for probe in results.probes],
        agreements=[
            dataclasses.replace(each, run_id=own(each.run_id), base_id=own(each.base_id)) for each in results.agreements
        ],
        load_requests=lambda: _relabelled(results.requests, experiment, labels),
    )
    part.names = {own(variant): named(name) for variant, name in results.names.items()}
    for table in _TABLES:
        setattr(part, table, _relabelled(getattr(results, table), experiment, labels))
    return part


def _relabelled(table: pd.DataFrame, experiment: str, labels: Mapping[str, str]) -> pd.DataFrame:
    table = table.copy()
    for column in {"run_id", "variant_id"} & set(table):
        table[column] = table[column].map(lambda id: f"{experiment}/{id}", na_action="ignore")
    if "label" in table:
        table["label"] = table["label"].map(lambda label: labels.get(label, label))
    table.insert(0, "experiment", experiment)
    return table
