"""summary.csv: each figure's mean over the launches of its case, with a 95% interval."""

from __future__ import annotations

import numpy as np
import pandas as pd

from llm_bench.analysis import stats
from llm_bench.analysis.energy import ESTIMATED
from llm_bench.analysis.tidy import FIGURE_COLUMNS

_LAST_COLUMNS = ["value", "ci_low", "ci_high", "runs", "method", "note", "variant_id"]


def summarise(launches: pd.DataFrame) -> pd.DataFrame:
    group = launches.groupby(["variant_id", "point", *FIGURE_COLUMNS], sort=False).ngroup()
    values = launches["value"].groupby(group).agg(["mean", "std", "count"])
    # A row takes its labels and its note from a launch that has the figure, if any does.
    examples = launches["value"].isna().groupby(group).idxmin() if len(launches) else []
    summary = launches.loc[examples].drop(columns=["run_id", "repeat", "point", "n", "value"]).reset_index(drop=True)
    half_width = stats.half_width(values["std"] / np.sqrt(values["count"]), values["count"] - 1.0)
    summary["value"] = values["mean"]
    summary["runs"] = values["count"]
    summary["ci_low"] = (values["mean"] - half_width).clip(lower=0)
    summary["ci_high"] = values["mean"] + half_width
    any_estimated = (launches["method"] == ESTIMATED).groupby(group).any()
    summary["method"] = summary["method"].mask(any_estimated, ESTIMATED)
    return summary[[*summary.columns.drop(_LAST_COLUMNS), *_LAST_COLUMNS]]
