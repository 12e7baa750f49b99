"""Collects what a user's own scenario says of its metrics, for run.json. The analysis never imports a user's code."""

from __future__ import annotations

from typing import Any

import msgspec

from llm_bench.analysis.metrics import catalog
from llm_bench.errors import UsageError
from llm_bench.records import Selector
from llm_bench.store.run_record import ScenarioMetrics


def declared_metrics(scenario: type) -> ScenarioMetrics:
    """What it inherits from a packaged class is left out, so that a later release's choice applies to old results."""
    own_classes = [kind for kind in scenario.__mro__ if not kind.__module__.startswith("llm_bench.")]

    def declared(attribute: str) -> Any:
        return next((vars(kind)[attribute] for kind in own_classes if attribute in vars(kind)), ())

    found = {name: declared(f"{name}_metrics") for name in ("headline", "gated", "own")}
    try:
        metrics = msgspec.convert(msgspec.to_builtins(found, enc_hook=str), ScenarioMetrics)
    except msgspec.ValidationError as error:
        raise UsageError(
            f"{scenario.__name__} needs tuples of names in headline_metrics and gated_metrics, "
            f"and a tuple of Metric in own_metrics: {error}"
        ) from None
    for text in (*metrics.headline, *metrics.gated):
        name, stat = Selector.parse(text)
        metric = catalog.find(name, metrics.own)
        if metric is None:
            raise UsageError(f"{scenario.__name__} names the unknown metric {name}. Declare it in own_metrics.")
        if stat and stat not in metric.stats:
            raise UsageError(f"{scenario.__name__} names {text}, but {name} has only {', '.join(metric.stats)}")
    return metrics
