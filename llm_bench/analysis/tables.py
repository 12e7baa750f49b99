"""The tidy tables of an experiment, built from its raw files one run at a time."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from llm_bench.analysis import findings as checks
from llm_bench.analysis import stats
from llm_bench.analysis.figures import BREAKDOWNS, Figure
from llm_bench.analysis.findings import Finding
from llm_bench.analysis.pooling import figures_of
from llm_bench.analysis.sketch import MOST_SKETCHES, Sketch, sketch
from llm_bench.config.options import flatten
from llm_bench.errors import UsageError
from llm_bench.store.csv_file import write_csv
from llm_bench.store.reader import Damaged, read_info, read_run
from llm_bench.store.writer import COMPLETE, SCHEMA_VERSION

FIGURE = [*BREAKDOWNS, "metric", "stat", "unit"]
_ROW = [*FIGURE, "value", "n", "method", "note"]
_CASE = ["case_id", "backend", "mode", "model", "scenario", "workload", "simulated"]
_VERSIONS = ["llm_bench", "python", "vllm", "torch", "transformers"]
_HARDWARE = ["host", "os", "cpu", "cpu_count", "ram_bytes"]
_UNFINISHED = "the run did not finish: it was killed, or is still going"


@dataclass
class Results:
    """An experiment's tables, as in its CSV files. `launches` has each launch's figures, before they are averaged."""

    output_dir: Path
    summary: pd.DataFrame
    metrics: pd.DataFrame
    runs: pd.DataFrame
    checks: pd.DataFrame
    launches: pd.DataFrame
    infos: dict[str, dict[str, Any]] = field(repr=False)
    sketches: list[Sketch] = field(repr=False)

    @property
    def ok(self) -> bool:
        return bool(self.runs["status"].isin(COMPLETE).all())

    def write(self) -> None:
        for name in ("summary", "metrics", "runs", "checks"):
            write_csv(getattr(self, name), self.output_dir / f"{name}.csv")


def swept_value(config: Mapping[str, Any], key: str) -> Any:
    value: Any = config
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    if key in ("backend", "scenario", "workload"):
        return value["name"]
    return json.dumps(value) if isinstance(value, Mapping | list) else value


def _case(info: Mapping[str, Any], swept: Iterable[str]) -> dict[str, Any]:
    config = info["config"]
    backend = config["backend"]
    model = backend.get("model") or info.get("settings", {}).get("model")
    names = backend["name"], backend.get("serving_mode"), model, config["scenario"]["name"], config["workload"]["name"]
    cells = dict(zip(_CASE, (info["case_id"], *names, bool(info.get("simulated"))), strict=True))
    return cells | {key: swept_value(config, key) for key in swept}


def _rows(figures: Iterable[Figure], owner: int, simulated: bool) -> Iterable[tuple[Any, ...]]:
    for figure in figures:
        method = "simulated" if simulated and figure.method in ("", "engine", "scraped") else figure.method
        for stat, value in figure.stats():
            yield (
                owner,
                *figure.key,
                stat,
                figure.unit,
                value,
                figure.n if value is not None else 0,
                method,
                figure.note,
            )


def _joined(rows: list[tuple[Any, ...]], owners: list[dict[str, Any]], lead: list[str]) -> pd.DataFrame:
    """Rows of figures, each with the labels of its trial or point."""
    figures = pd.DataFrame(rows, columns=["owner", *_ROW], dtype=object).astype(
        {"value": float, "n": int, "owner": int}
    )
    labels = pd.DataFrame(owners, columns=list(dict.fromkeys([*lead, *(key for owner in owners for key in owner)])))
    for name in labels.columns:  # whole numbers stay whole beside empty cells
        if pd.api.types.is_float_dtype(labels[name]) and (labels[name].dropna() % 1 == 0).all() and name != "rate":
            labels[name] = labels[name].astype("Int64")
    return pd.concat([labels.take(figures.pop("owner")).reset_index(drop=True), figures], axis=1)


def _summary(launches: pd.DataFrame) -> pd.DataFrame:
    group = launches.groupby(["variant_id", "point", *FIGURE], sort=False).ngroup()
    values = launches["value"].groupby(group).agg(["mean", "std", "count"])
    # Labels come from a launch that has the figure, if one does.
    chosen = launches["value"].isna().groupby(group).idxmin() if len(launches) else []
    summary = launches.loc[chosen].drop(columns=["run_id", "repeat", "point", "n", "value"]).reset_index(drop=True)
    reach = stats.half_width(values["std"] / np.sqrt(values["count"]), values["count"] - 1.0)
    summary["value"], summary["runs"] = values["mean"], values["count"]
    summary["ci_low"], summary["ci_high"] = (values["mean"] - reach).clip(lower=0), values["mean"] + reach
    estimated = (launches["method"] == "estimated").groupby(group).any()
    summary["method"] = summary["method"].mask(estimated, "estimated")
    tail = ["value", "ci_low", "ci_high", "runs", "method", "note", "variant_id"]
    return summary[[name for name in summary.columns if name not in tail] + tail]


def _run_row(id: str, info: Mapping[str, Any], swept: Iterable[str]) -> dict[str, Any]:
    gpus = info.get("gpus", [])
    return {
        "run_id": id,
        **_case(info, swept),
        "repeat": info["config"]["repeat"],
        "status": info["status"],
        "error": info.get("error"),
        "started": pd.Timestamp(info["started_at"], unit="s", tz="UTC").isoformat(timespec="seconds"),
        "no_weights": bool(info.get("no_weights")),
        **{name: info["versions"].get(name) for name in _VERSIONS},
        **{name: info["hardware"].get(name) for name in _HARDWARE},
        "gpu": ", ".join(sorted({gpu["name"] for gpu in gpus})) or None,
        "gpu_count": len(gpus) if gpus else None,
        "gpu_driver": info.get("gpu_driver"),
        "variant_id": info["variant_id"],
        "schema_version": info["schema_version"],
    }


def _planned(folder: Path) -> list[str]:
    try:
        manifest = json.loads((folder / "experiment.json").read_text(encoding="utf-8"))
        if manifest["schema_version"] > SCHEMA_VERSION:
            raise UsageError(
                f"{folder} was written by a newer llm-bench (schema {manifest['schema_version']}). Upgrade."
            )
        return list(manifest["runs"])
    except (OSError, ValueError, KeyError, TypeError):
        return []  # the runs stand on their own


def read(output_dir: str | Path) -> Results:
    """The tables of a stored experiment. Nothing is written."""
    folder = Path(output_dir)
    present = sorted(path.name for path in folder.glob("runs/*") if path.is_dir())
    if not present:
        raise UsageError(f"{folder} holds no llm-bench experiment: it has no runs/ folder with a run in it")
    infos: dict[str, dict[str, Any]] = {}
    lost: dict[str, tuple[str, str]] = {}
    ids = list(dict.fromkeys([*_planned(folder), *present]))
    for id in ids:
        try:
            if (folder / "runs" / id).is_dir():
                infos[id] = read_info(folder / "runs" / id)
            else:
                lost[id] = "missing", "it was planned, but has not run"
        except Damaged as error:
            lost[id] = "damaged", str(error)
    swept = [key for key in dict.fromkeys(key for info in infos.values() for key in info["swept"]) if key not in _CASE]
    findings: list[Finding] = []
    trial_rows: list[tuple[Any, ...]] = []
    point_rows: list[tuple[Any, ...]] = []
    trials: list[dict[str, Any]] = []
    points: list[dict[str, Any]] = []
    sketches: dict[str, Sketch] = {}
    for id, info in infos.items():
        if info["status"] == "running":
            info["status"], info["error"] = "interrupted", _UNFINISHED
        try:
            run = read_run(folder / "runs" / id, info)
            by_trial, by_point = figures_of(run)
            findings += checks.of_run(run)
        except (Damaged, ValueError, KeyError, TypeError) as error:
            info["status"], info["error"] = "damaged", str(error)
            continue
        labels = {"run_id": id, "repeat": info["config"]["repeat"], **_case(info, swept)}
        simulated, ranks = labels["simulated"], info.get("adapters", {})
        for trial, figures in by_trial:
            trial_rows += _rows(figures, len(trials), simulated)
            trials.append(labels | {"trial": trial.number, "kind": trial.kind} | trial.point)
        for point, figures in by_point.items():
            for rank in dict.fromkeys(ranks.get(figure.adapter) for figure in figures):
                same = [figure for figure in figures if ranks.get(figure.adapter) == rank]
                point_rows += _rows(same, len(points), simulated)
                ranked = {"rank": rank} if rank else {}
                points.append(labels | {"variant_id": info["variant_id"], "point": point} | json.loads(point) | ranked)
        if info["variant_id"] not in sketches and len(sketches) < MOST_SKETCHES and (drawn := sketch(run, by_point)):
            sketches[info["variant_id"]] = drawn
    rows = {id: _run_row(id, info, swept) for id, info in infos.items()}
    rows |= {id: {"run_id": id, "status": status, "error": why} for id, (status, why) in lost.items()}
    columns = list(rows[next(iter(infos))]) if infos else ["run_id", "case_id", "repeat", "status", "error"]
    runs = pd.DataFrame([rows[id] for id in ids], columns=columns)
    for id, status, cause in zip(runs["run_id"], runs["status"], runs["error"], strict=True):
        if status != "ok":
            detail = f"{id} is left out: {cause}" if status == "damaged" else cause
            findings.append(
                Finding(id, None, f"run_{status}", "warning" if status == "unsupported" else "error", detail)
            )
    findings += checks.across_runs({id: info for id, info in infos.items() if info["status"] != "damaged"})
    launches = _joined(point_rows, points, ["run_id", "repeat", "variant_id", "point", *_CASE, *swept])
    metrics = _joined(trial_rows, trials, ["run_id", "case_id", "repeat", "trial", "kind", *_CASE, *swept])
    table = pd.DataFrame(findings, columns=list(Finding._fields)).astype({"trial": "Int64"})
    return Results(
        folder,
        _blank_as_missing(_summary(launches)),
        _blank_as_missing(metrics),
        runs,
        table,
        launches,
        infos,
        list(sketches.values()),
    )


def _blank_as_missing(table: pd.DataFrame) -> pd.DataFrame:
    """As `pandas.read_csv` would give it, so that one filter serves the API and the files."""
    for name in (*BREAKDOWNS, "method", "note"):
        table[name] = table[name].mask(table[name] == "")
    return table


def settings_table(results: Results) -> dict[str, dict[str, Any]]:
    """For the first run of each case, its config and what the engine made of it."""
    firsts = {info["variant_id"]: info for info in reversed(results.infos.values())}
    return {
        info["label"]: flatten({"engine": info.get("settings", {}), **info["config"], "version": info["versions"]})
        for info in reversed(firsts.values())
    }
