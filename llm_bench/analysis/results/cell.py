"""summary.csv: each figure's mean over the launches of its case, with a 95% interval."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pandas as pd

from llm_bench.analysis.comparison.ratio import half_width
from llm_bench.analysis.metrics.energy import ESTIMATED
from llm_bench.analysis.metrics.figure import PARTIAL
from llm_bench.analysis.metrics.resources import NOT_SAMPLED
from llm_bench.analysis.results.tables import FIGURE_COLUMNS
from llm_bench.store.run_record import RunRecord, RunStatus

_LAST_COLUMNS = ["value", "ci_low", "ci_high", "runs", "method", "note", "variant_id"]


def figure_of_each_row(launches: pd.DataFrame) -> pd.Series:
    """A number that the rows of `Results.launches` share if they hold one figure of one case."""
    return launches.groupby(["variant_id", "point", *FIGURE_COLUMNS], sort=False).ngroup()


def is_partial(launches: pd.DataFrame) -> pd.Series:
    return launches["note"].astype(str).str.startswith(PARTIAL).astype(bool)


def without_needless_partial_rows(launches: pd.DataFrame) -> pd.DataFrame:
    """Where other launches have measured a figure in full, a partial one would only bias their mean."""
    partial = is_partial(launches)
    if not partial.any():
        return launches
    all_are_partial = partial.groupby(figure_of_each_row(launches)).transform("all").astype(bool)
    return launches[~partial | all_are_partial].reset_index(drop=True)


def is_gap(launches: pd.DataFrame) -> pd.Series:
    """The rows whose lack of a value makes their case's figure unknown.

    The launches that have a value may be the luckier ones, unless a meter merely took no sample in the window.
    """
    return launches["value"].isna() & (launches["note"] != NOT_SAMPLED)


def lost_launches(launches: pd.DataFrame, records: Mapping[str, RunRecord]) -> pd.Series:
    """For each row, how many launches of its case failed before they had measured its figure."""
    failed = {run_id for run_id, record in records.items() if record.status == RunStatus.FAILED}
    if not failed or launches.empty:
        return pd.Series(0, launches.index)
    of_case = Counter(records[run_id].variant_id for run_id in failed)
    measured = launches["run_id"].isin(failed).groupby(figure_of_each_row(launches)).transform("sum")
    lost = launches["variant_id"].map(of_case.__getitem__) - measured
    return lost.mask(launches["probe"].notna(), 0) if "probe" in launches else lost  # each launch probes other rates


def summarise(launches: pd.DataFrame, records: Mapping[str, RunRecord]) -> pd.DataFrame:
    group = figure_of_each_row(launches)
    gaps = is_gap(launches)
    has_gap = gaps.groupby(group).transform("any").astype(bool)
    values = launches["value"].mask(has_gap).groupby(group).agg(["mean", "std", "count"])
    # A row takes its labels and its note from the launch that says most: one with a gap, a remark, or a value.
    known = launches["value"].notna()
    rank = pd.Series(np.select([gaps, known & (launches["note"] != ""), known], [3, 2, 1]), launches.index)
    examples = rank.groupby(group).idxmax() if len(launches) else []
    summary = launches.loc[examples].drop(columns=["run_id", "repeat", "point", "n", "value"]).reset_index(drop=True)
    reach = half_width(values["std"] / np.sqrt(values["count"]), values["count"] - 1.0)
    summary["value"] = values["mean"]
    summary["runs"] = values["count"]
    summary["ci_low"] = (values["mean"] - reach).clip(lower=0)
    summary["ci_high"] = values["mean"] + reach
    any_estimated = (launches["method"] == ESTIMATED).groupby(group).any()
    summary["method"] = summary["method"].mask(any_estimated, ESTIMATED)
    _note_missing_launches(summary, launches, group, lost_launches(launches, records))
    return summary[[*summary.columns.drop(_LAST_COLUMNS), *_LAST_COLUMNS]]


def _note_missing_launches(summary: pd.DataFrame, launches: pd.DataFrame, group: pd.Series, lost: pd.Series) -> None:
    flags = pd.DataFrame({"gaps": is_gap(launches), "known": launches["value"].notna(), "rows": 1})
    counts = flags.groupby(group).sum()
    counts["lost"] = lost.groupby(group).max()
    for row in counts[(counts["known"] > 0) & ((counts["gaps"] > 0) | (counts["lost"] > 0))].itertuples():
        if row.gaps:
            remark = f"unknown in {row.gaps} of {row.rows} launches"
        else:
            remark = f"from {row.known} of {row.rows + row.lost} launches, since {row.lost} failed"
        summary.loc[row.Index, "note"] = "; ".join(filter(None, [remark, summary.loc[row.Index, "note"]]))
