"""Prints docs/metric-reference.md, from the metric catalog and the scenarios. `make docs` runs it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from llm_bench.analysis.metrics.catalog import TOPICS
from llm_bench.config.choices import SCENARIO

_INTRODUCTION = """\
# Metric reference

<!-- `make docs` writes this page from llm_bench/analysis/metrics/catalog.py. Make changes there. -->

These are the values of the `metric` column. [Method](metrics.md) explains the timestamps and the meters.
"Kind" says how the trials of a launch are pooled.
"Better" is the direction that the report and the [gate](gate.md) treat as an improvement. The latency of a command runs
from when it was sent until it was done.
"""


def _names(selectors: Iterable[str]) -> str:
    return ", ".join(f"`{selector}`" for selector in selectors)


def _lines() -> Iterator[str]:
    yield _INTRODUCTION
    for topic in TOPICS:
        yield f"## {topic.title}\n"
        yield "| Metric | Unit | Kind | Better | Definition |\n|---|---|---|---|---|"
        for metric in topic.metrics:
            yield f"| `{metric.name}` | {metric.unit} | {metric.pooling} | {metric.better} | {metric.definition} |"
        yield ""
    yield "## Metrics of each scenario\n"
    yield "The gate judges the gated metrics, unless you name others with `--metric`. The report shows the headline"
    yield "metrics, and the console the main ones. For a distribution, both use the median"
    yield "unless another statistic is named.\n"
    yield "| Scenario | Gated | Headline |\n|---|---|---|"
    for name, choice in SCENARIO.choices.items():
        yield f"| `{name}` | {_names(choice.options.gated_metrics)} | {_names(choice.options.headline_metrics)} |"


def page() -> str:
    return "\n".join(_lines()) + "\n"


if __name__ == "__main__":
    print(page(), end="")
