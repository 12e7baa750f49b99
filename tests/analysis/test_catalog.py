"""The catalog is the one place that declares a metric, and all else agrees with it."""

import re

import pandas as pd
import pytest

from llm_bench.analysis.metrics import catalog
from llm_bench.config.choices import SCENARIO
from llm_bench.records import Selector, findings
from llm_bench.store.run_record import RunStatus
from scripts import finding_reference, metric_reference
from tests.helpers import DATA, ROOT

STORED_SUMMARIES = [DATA / "experiment_v1/summary.csv", *ROOT.glob("results/reference/*/summary.csv")]
STORED = pd.concat(pd.read_csv(path) for path in STORED_SUMMARIES)


def test_the_manual_is_up_to_date():
    assert (ROOT / "docs/metric-reference.md").read_text() == metric_reference.page(), "run `make docs`"


def test_each_metric_is_declared_once_and_is_used():
    constants = {name: value for name, value in vars(catalog).items() if isinstance(value, catalog.Metric)}
    assert [name.lower() for name in constants] == [metric.name for topic in catalog.TOPICS for metric in topic.metrics]
    source = "".join(path.read_text() for path in ROOT.glob("llm_bench/**/*.py"))
    commands = {f"{kind}_latency".upper() for kind in re.findall(r'kind = "(\w+)"', source)}
    assert set(constants) - set(re.findall(r"catalog\.(\w+)", source)) - commands == set()


def test_released_results_have_the_catalogs_units_and_statistics():
    assert STORED["metric"].nunique() > 50
    for name, rows in STORED.groupby("metric"):
        metric = catalog.BY_NAME[name]
        assert (set(rows["unit"]), set(rows["stat"])) == ({metric.unit}, set(metric.stats()) - {"p95"}), name


def test_released_metrics_keep_their_direction():
    others = {"slo_attainment", "requests_ok", "output_tokens", "cache_hit_rate", "probe_passed", "healthy"}
    others |= {"memory_freed", "max_sequence_len", "kv_cache_tokens", "kv_cache_blocks", "output_agreement"}
    for name in {*STORED["metric"], *others}:
        metric = catalog.BY_NAME[name]
        assert (metric.better == "higher") == (name in others or metric.unit.endswith(("/s", "/J"))), name


@pytest.mark.parametrize("scenario", SCENARIO.choices)
def test_a_scenario_names_only_what_exists(scenario):
    options = SCENARIO.choices[scenario].options
    for name, stat in map(Selector.parse, options.headline_metrics + options.gated_metrics):
        assert stat in ("", *catalog.BY_NAME[name].stats())


def test_every_finding_comes_from_the_catalog_and_is_in_the_manual():
    assert (ROOT / "docs/findings.md").read_text() == finding_reference.page(), "run `make docs`"
    source = "".join(path.read_text() for path in ROOT.glob("llm_bench/**/*.py"))
    assert re.findall(r'[Ff]inding\(\s*"\w+"', source) == []
    raised = {name.lower() for name in re.findall(r"\b([A-Z_]+)\(", source)} | {f"run_{each}" for each in RunStatus}
    assert findings.BY_NAME.keys() <= raised
