"""The regression gate: a ratio, an interval and a verdict for each gated figure."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from llm_bench.analysis import matching, stats
from llm_bench.analysis.matching import Case, Pair
from llm_bench.analysis.tables import Results, read
from llm_bench.errors import UsageError
from llm_bench.reporting.overview import higher_is_better, point_name

GATED = {
    "batch": ("prefill_latency", "decode_latency", "output_throughput"),
    "serve": ("ttft", "tpot", "e2e_latency", "output_throughput"),
    "capacity": ("max_rate",),
    "lora": ("load_adapter_latency", "swap_ttft", "cycle_time", "output_throughput"),
    "weight_sync": ("sync_weights_latency", "sync_ttft"),
    "sleep": ("sleep_latency", "wake_ttft", "cycle_time"),
    "startup": ("startup_time",),
}
COLUMNS = (
    "case_id case point metric stat unit better base candidate ratio ci_low ci_high base_runs candidate_runs paired "
    "tolerance verdict more_launches reason differences method"
)
Key = tuple[str, str, str]  # point, metric, stat


@dataclass
class Comparison:
    table: pd.DataFrame

    @property
    def verdict(self) -> str:
        found = set(self.table["verdict"])
        return "regression" if "regression" in found else "pass" if found == {"pass"} else "inconclusive"


def _figures(case: Case, metrics: Sequence[str]) -> dict[Key, pd.DataFrame]:
    """The launches of each gated figure. With no stat named, a distribution's is its median."""
    table = case.results.launches
    table = table[
        table["run_id"].isin(case.infos)
        & (table["device"] + table["replica"] + table["adapter"] + table["phase"] == "")
    ]
    table = table[~table["point"].str.contains('"probe"')]  # a search visits other rates each time
    found = {}
    for wanted in metrics or GATED.get(case.first["config"]["scenario"]["name"], GATED["serve"]):
        metric, _, stat = wanted.partition(":")
        rows = table[table["metric"] == metric]
        stat = stat or next((name for name in ("p50", "value", "max", "mean") if (rows["stat"] == name).any()), "value")
        for point, launches in rows[rows["stat"] == stat].groupby("point", sort=False):
            found[point, metric, stat] = launches.sort_values("repeat")
    return found


def _rows(pair: Pair, metrics: Sequence[str]) -> Iterator[dict[str, Any]]:
    cases = [case for case in (pair.base, pair.candidate) if case]
    name = " against ".join(reversed(dict.fromkeys(case.first["label"] for case in cases)))
    common = {"case_id": cases[-1].first["case_id"], "case": name, "differences": "; ".join(pair.differences)}
    base, candidate = (_figures(case, metrics) if case else {} for case in (pair.base, pair.candidate))
    any_row = False
    for key in dict.fromkeys([*base, *candidate]):
        sides = [side[key] for side in (base, candidate) if key in side]
        known = [side["value"].notna() for side in sides]
        if len(sides) == 2 and not metrics and not any(mask.any() for mask in known):
            continue  # such as decode, for replies of one token
        obstacles = list(pair.obstacles)
        if len(sides) < 2:
            obstacles.append("only one side has this figure")
        elif not all(mask.all() for mask in known):
            obstacles.append(f"the figure is unknown: {pd.concat(sides).query('value.isna()')['note'].iloc[0]}")
        elif len(methods := set(pd.concat(sides)["method"])) > 1:
            obstacles.append(
                f"it was measured in different ways: {', '.join(sorted(m or 'directly' for m in methods))}"
            )
        unit, any_row = sides[0]["unit"].iloc[0], True
        row = common | dict(zip(("point", "metric", "stat"), (point_name(key[0]), *key[1:]), strict=True))
        row |= {"unit": unit, "better": "higher" if higher_is_better(key[1], unit) else "lower", "obstacles": obstacles}
        yield row | {
            "sides": [side.dropna(subset="value") for side in sides],
            "paired": pair.paired,
            "method": sides[-1]["method"].iloc[0],
        }
    if not any_row:
        yield common | {"obstacles": pair.obstacles or ["it has none of the gated figures"], "sides": []}


def _judge(row: dict[str, Any], tolerance: float, tests: int) -> dict[str, Any]:
    obstacles, sides = row.pop("obstacles"), row.pop("sides")
    row |= {"verdict": "inconclusive", "tolerance": tolerance, "reason": "; ".join(obstacles)}
    if len(sides) < 2 or not all(map(len, sides)):
        return row
    base, candidate = (side["value"].tolist() for side in sides)
    row["paired"] = row["paired"] and sides[0]["repeat"].tolist() == sides[1]["repeat"].tolist()
    row |= {"base": sum(base) / len(base), "candidate": sum(candidate) / len(candidate)}
    row |= {"base_runs": len(base), "candidate_runs": len(candidate)}
    if min(*base, *candidate) <= 0:
        same = len({*base, *candidate}) == 1 and not obstacles
        return row | ({"verdict": "pass"} if same else {"reason": row["reason"] or "a value of 0 has no ratio"})
    ratio = stats.ratio(base, candidate, row["paired"])
    row |= dict(zip(("ratio", "ci_low", "ci_high"), (ratio.value, *ratio.interval()), strict=True))
    if obstacles:
        return row
    rule = ratio, row["better"] == "higher", tolerance, tests
    row["verdict"] = stats.verdict(*rule)
    if row["verdict"] == "inconclusive":
        row["more_launches"] = more = stats.more_launches(*rule)
        why = "one launch shows nothing of the noise" if math.isnan(ratio.error) else "the noise hides the answer"
        row["reason"] = f"{why}: add about {more} launch(es) a side" if more else "the ratio sits on the tolerance"
    return row


def compare(
    base: str | Path,
    candidate: str | Path | None = None,
    *,
    by: str | None = None,
    baseline: str | None = None,
    tolerance: float = 0.05,
    tolerances: Mapping[str, float] | None = None,
    metrics: Sequence[str] = (),
) -> Comparison:
    """Compare two experiments, or with `by` the values of one swept key.

    `metrics` replaces the gated ones, each as `name` or `name:stat`. `tolerances` overrides `tolerance` by name.
    """
    tolerances = tolerances or {}
    if (candidate is None) == (by is None) or (baseline and not by):
        raise UsageError("compare takes BASE CANDIDATE, or DIR --by KEY [--baseline VALUE]")
    if not all(0 <= share < 1 for share in (tolerance, *tolerances.values())):
        raise UsageError("a tolerance must be from 0 to below 100%, written as 5% or 0.05")
    sides: list[Results] = [read(folder) for folder in (base, candidate) if folder is not None]
    pairs = matching.within(sides[0], by, baseline) if by else matching.across(*sides)
    rows = [row for pair in pairs for row in _rows(pair, metrics)]
    gated = {name for row in rows if "metric" in row for name in (row["metric"], f"{row['metric']}:{row['stat']}")}
    for name in (*metrics, *tolerances) if any(len(side.launches) for side in sides) and (gated or metrics) else ():
        if name not in gated:
            hint = "summary.csv lists them" if name in metrics else "Gate it with --metric"
            raise UsageError(f"{name} is not a figure that this comparison has. {hint}.")
    for side in sides:
        for run in side.runs[~side.runs["run_id"].isin(side.infos)].itertuples():
            rows.append({"case": run.run_id, "obstacles": [f"the run is {run.status}: {run.error}"], "sides": []})

    def allowed(row: dict[str, Any]) -> float:
        return tolerances.get(
            f"{row.get('metric')}:{row.get('stat')}", tolerances.get(row.get("metric", ""), tolerance)
        )

    table = pd.DataFrame([_judge(row, allowed(row), len(rows)) for row in rows], columns=COLUMNS.split())
    return Comparison(table.astype(dict.fromkeys(("base_runs", "candidate_runs", "more_launches"), "Int64")))
