"""Adding a backend or a scenario to the package touches no other file."""

import os
import re
import shutil

import pytest

import llm_bench
from tests.helpers import QUIET, ROOT, cli, figure

BACKEND = """
from dataclasses import dataclass
from steady_backend import SteadyBackend
from llm_bench.backends.options import BackendOptions

@dataclass
class Paced(BackendOptions):
    step_ms: float = 1.0

    def create(self):
        return SteadyBackend(self.step_ms)
"""
SCENARIO = """
from dataclasses import dataclass
from llm_bench.config.options import Count
from llm_bench.scenarios.base import Scenario, batch_of

@dataclass
class Once(Scenario):
    headline_metrics = ("requests_ok",)

    size: Count = 2

    def measure(self, bench):
        bench.trial(batch_of(bench, bench.workload.points()[0], self.size), {})
"""


@pytest.mark.slow
def test_a_new_module_is_a_choice_with_checked_keys_a_line_of_help_and_its_own_headline(tmp_path):
    package = shutil.copytree(ROOT / "llm_bench", tmp_path / "llm_bench")
    (package / "backends/paced.py").write_text(BACKEND)
    (package / "scenarios/once.py").write_text(SCENARIO)
    copy = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'examples'}"}}
    assert {"paced", "once"} <= set(cli("--help", **copy).stdout.replace(",", " ").split())
    assert "bad value scenario.size=0" in cli("scenario=once", "scenario.size=0", **copy).stderr
    done = cli("backend=paced", "scenario=once", "scenario.size=3", *QUIET, "output_dir=out", **copy)
    assert re.search(r"^ttft p50 +requests_ok .*\n\S+ ms +3 ", done.stdout, re.MULTILINE)  # next to the main figure
    assert figure(llm_bench.read(tmp_path / "out"), "requests_ok") == 3
