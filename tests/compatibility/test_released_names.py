"""What released versions promised: their stored results, and the names in tests/data/public_names.json."""

import dataclasses
import inspect
import json
import re
import shutil

import pandas as pd
import pytest

import llm_bench
from llm_bench import cli
from llm_bench.config.choices import GROUPS
from llm_bench.config.options import defaults, flatten
from llm_bench.config.schema import Root
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store import layout
from llm_bench.workflows.gate import comparison
from llm_bench.workloads import listing
from tests.helpers import DATA

VERSION_1 = DATA / "experiment_v1"
VERSION_2 = DATA / "experiment_v2"
RELEASED_PERCENTILES = [50, 90, 99]
PINNED = json.loads((DATA / "public_names.json").read_text())


def flags(capsys, *command):
    with pytest.raises(SystemExit):
        cli.execute([*command, "--help"])
    return sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", capsys.readouterr().out)))


def members(thing):
    if inspect.isfunction(thing):
        return list(inspect.signature(thing).parameters)
    fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
    return sorted({*fields, *(name for name in vars(thing) if not name.startswith("_"))})


def public_names(capsys):
    names = {f"flags {command}".strip(): flags(capsys, *command.split()) for command in ("", *cli.SUBCOMMANDS)}
    names["keys"] = list(flatten(defaults(Root)))
    for group in GROUPS:
        for choice in group.choices.values():
            node = group.default_node(choice)
            names[f"keys {group.name}={choice.name}"] = sorted({*node, *flatten(node)})
    names |= {f"api {name}": members(getattr(llm_bench, name)) for name in llm_bench.__all__}
    names |= {f"columns {file}": columns for file, columns in layout.COLUMNS.items()}
    results = llm_bench.read(VERSION_1)
    names |= {
        f"columns {table}.csv": list(getattr(results, table)) for table in ("summary", "metrics", "runs", "checks")
    }
    return names | {"columns comparison.csv": comparison.COLUMNS, "columns workload": list(listing.COLUMNS)}


def test_no_public_name_has_gone(capsys):
    current = public_names(capsys)
    gone = {place: set(names) - set(current.get(place, ())) for place, names in PINNED.items()}
    assert {place: names for place, names in gone.items() if names or place not in current} == {}


@pytest.mark.parametrize("table", ["summary", "metrics", "runs", "checks"])
def test_an_experiment_of_version_1_gives_the_tables_that_it_stored(table, tmp_path):
    llm_bench.report(shutil.copytree(VERSION_1, tmp_path / "copy"), percentiles=RELEASED_PERCENTILES)
    assert_same_table(table, VERSION_1, tmp_path / "copy")


def test_an_experiment_of_version_2_gives_the_tables_that_it_stored(tmp_path):
    """It has two clients. One launch is whole, and the other was killed after a pause."""
    llm_bench.report(shutil.copytree(VERSION_2, tmp_path / "copy"), percentiles=RELEASED_PERCENTILES)
    for table in ("summary", "metrics", "runs", "checks", "over_time"):
        assert_same_table(table, VERSION_2, tmp_path / "copy")


def assert_same_table(table, *folders):
    stored, rebuilt = (pd.read_csv(folder / f"{table}.csv") for folder in folders)
    if "metric" in stored:  # a later release may add metrics
        rebuilt = rebuilt[rebuilt["metric"].isin(stored["metric"])].reset_index(drop=True)
    if "detail" in stored:  # a count now has its plural
        stored["detail"] = stored["detail"].replace(r"request\(s\)", "requests", regex=True)
    pd.testing.assert_frame_equal(rebuilt[stored.columns], stored, rtol=1e-9, atol=0)


def test_the_records_of_version_1_hold_all_of_run_json():
    for run_id, record in llm_bench.read(VERSION_1).records.items():
        info = record.as_dict()
        stored = json.loads((VERSION_1 / "runs" / run_id / "run.json").read_text())
        assert {key: info[key] for key in stored} == stored


def test_a_stored_config_still_gives_its_case_id(model, monkeypatch):
    monkeypatch.chdir(model.parent)  # the config names the folder "tiny"
    info = json.loads(next(VERSION_1.glob("runs/*/run.json")).read_text())
    assert LaunchSpec.of(info["config"]).case_id == info["case_id"]
