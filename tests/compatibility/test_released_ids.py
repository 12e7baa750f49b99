"""A config keeps its ids, so that a stored baseline still joins and an unfinished experiment still resumes.

tests/data/released_ids.json holds what the first release gave, and the config that it saved in run.json. Where a
packaged config has changed since, its overrides put the released values back.
"""

import json

import pytest
import yaml

from llm_bench.experiment.sweep import compose
from tests.helpers import DATA

PINNED = json.loads((DATA / "released_ids.json").read_text())
each_config = pytest.mark.parametrize("pinned", PINNED, ids=lambda pinned: pinned["launches"][0]["run_id"])


@pytest.fixture(autouse=True)
def files_that_the_configs_name(model, tmp_path, monkeypatch):
    (tmp_path / "tiny").symlink_to(model)
    (tmp_path / "workloads").symlink_to(DATA / "workloads")
    monkeypatch.chdir(tmp_path)


@each_config
def test_a_command_gives_its_released_ids_and_labels(pinned):
    launches = compose(pinned["config_name"], None, pinned["overrides"], multirun=True).launches
    assert [
        {"case_id": launch.case_id, "run_id": launch.run_id, "label": launch.label} for launch in launches
    ] == pinned["launches"]


@each_config
def test_a_saved_config_loads_and_gives_its_case_id(pinned, tmp_path):
    (tmp_path / "saved.yaml").write_text(yaml.safe_dump(pinned["saved_config"]))
    (launch,) = compose("saved", tmp_path, [], multirun=False).launches
    assert launch.case_id == pinned["launches"][0]["case_id"]
