"""A user's own backend, workload and scenario keep working, with everything that they import.

tests/data/released_imports.json gives each released name, and the parameters of those that can be called.
"""

import inspect
import json
import pkgutil
import shutil

import pytest
import yaml

import llm_bench
from tests.helpers import DATA, error_of, figure, raw

IMPORTS = json.loads((DATA / "released_imports.json").read_text())
PLUGINS = "tests.compatibility.released_plugins"


def run(folder, scenario, backend=None, **workload):
    config = {
        "backend": {"_target_": f"{PLUGINS}.AsyncEngine", **(backend or {})},
        "scenario": scenario,
        "workload": {"_target_": f"{PLUGINS}.Counting", **workload},
        "meters": {"energy": False, "memory": False},
    }
    (folder / "mine.yaml").write_text(yaml.safe_dump(config))
    return llm_bench.run("mine", config_dir=folder, output_dir=folder / "out", quiet=True)


@pytest.mark.engine  # one of the modules imports torch
def test_every_released_name_imports_and_takes_its_arguments_in_their_order():
    for name, released in IMPORTS.items():
        thing = pkgutil.resolve_name(name)
        if released:
            parameters = inspect.signature(thing).parameters
            assert list(parameters)[: len(released)] == released, name
            added = list(parameters.values())[len(released) :]
            required = [each for each in added if each.default is each.empty and each.kind != each.VAR_POSITIONAL]
            assert not required, name


def test_a_scenario_with_state_closures_and_figures_of_its_own(tmp_path):
    results = run(tmp_path, {"_target_": f"{PLUGINS}.Compaction"}, logprobs=1)
    assert error_of(results) is None
    assert raw(results, "trials.csv")["kind"].tolist() == ["load", "warmup", "settle", *["measure"] * 3, "result"]
    assert json.loads(raw(results, "trials.csv")["point"][3]) == {"round": 0, "unset": None}
    assert [figure(results, name, round=1) for name in ("compaction_rate", "output_tokens")] == [40, 4]
    assert figure(results, "compact_latency", "p50", round=1) > 0
    assert figure(results, "jobs_seen") == 6
    assert {"counted", "cleaned"} <= set(results.checks["check"])
    (info,) = results.infos.values()
    assert (info["strategy"], info["settings"], info["status"]) == ("eager", {"flavour": "async"}, "ok")
    folders = results.output_dir, shutil.copytree(results.output_dir, tmp_path / "copy")
    table = llm_bench.compare(*folders, metrics=["compaction_rate", "blocks_left"]).table
    assert dict(table[["metric", "better"]].values) == {"compaction_rate": "higher", "blocks_left": "lower"}
    assert set(llm_bench.compare(*folders).table["metric"]) == {"ttft", "tpot", "e2e_latency", "output_throughput"}


def test_a_scenario_derived_from_a_packaged_one(tmp_path):
    results = run(tmp_path, {"_target_": f"{PLUGINS}.TwiceOver", "iterations": 3, "batch_size": 2})
    assert figure(results, "requests_ok") == 3 * 2 * 2


def test_a_backend_that_gives_its_cause_only_in_words_still_ends_a_hopeless_warm_up(tmp_path):
    results = run(tmp_path, {"name": "batch"}, {"fails_with": "HTTP 400: no such field"})
    assert "every warm-up request failed: HTTP 400" in error_of(results)


def test_a_users_own_names_and_words_do_not_clash_with_later_ones(tmp_path):
    results = run(tmp_path, {"_target_": f"{PLUGINS}.Borrowing"}, {"_target_": f"{PLUGINS}.Particular"})
    assert error_of(results) is None
    assert [figure(results, "requests_ok", batch_size=size) for size in (1, 2)] == [1, 2]
