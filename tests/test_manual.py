"""The manual's links lead somewhere, it names every key, and its examples of users' classes run as they are printed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import llm_bench
from llm_bench.backends.base import DEFAULT_MODEL
from llm_bench.cli.run import run
from llm_bench.config.choices import GROUPS
from llm_bench.experiment.sweep import compose
from llm_bench.host import machine
from scripts import format_reference
from tests.helpers import QUIET, ROOT, figure
from tests.manual import blocks, python_with

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {"", *(re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)}


def test_every_link_leads_to_a_heading_and_the_readme_to_every_page():
    links = [
        ((page.parent / path).resolve() if path else page, anchor, page.name)
        for page in PAGES
        for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())
    ]
    sources = [ROOT / "Makefile", *ROOT.glob("llm_bench/**/*.py"), *ROOT.glob("examples/*.y*ml")]
    links += [
        (ROOT / path, "", each.name) for each in sources for path in re.findall(r"docs/[\w/-]+\.md", each.read_text())
    ]
    assert [link for link in links if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []
    assert {path for path, _, source in links if source == "README.md"} >= set(PAGES[1:])


def test_every_key_is_named():
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", "".join(map(Path.read_text, PAGES[2:]))))))
    assert {key for group in GROUPS for choice in group.choices.values() for key in choice.keys} - named == set()


def test_the_page_of_formats_is_that_of_the_table():
    assert (ROOT / "docs/formats.md").read_text() == format_reference.page(), "run `make docs`"


@pytest.mark.parametrize("guide", ["did-it-get-slower", "how-much-load", "which-settings"])
def test_a_guides_config_composes(guide, tmp_path):
    (config,) = blocks(f"guides/{guide}.md", "yaml")
    (tmp_path / "mine.yaml").write_text(config)
    (launch,) = compose("mine", tmp_path, [], multirun=False).launches
    assert launch.config["backend"]["device"] == "simulated"


def test_the_commands_that_choose_a_mode_repeat_a_small_model_and_compile_nothing_on_a_cpu(monkeypatch):
    monkeypatch.setattr(machine, "vllm_version", lambda: "0.32.0+cpu")
    monkeypatch.chdir(ROOT)
    composed = []
    monkeypatch.setattr("llm_bench.experiment.runner.run_sweep", lambda sweep, **_: sys.exit(composed.append(sweep)))
    page = (ROOT / "docs/guides/which-mode.md").read_text().replace("\\\n", "")
    for command in re.findall(r"^llm-bench (.*)", page, re.MULTILINE):
        with pytest.raises(SystemExit):
            run(shlex.split(command))
    assert [len(sweep.launches) for sweep in composed] == [15, 9]
    backends = [launch.config["backend"] for sweep in composed for launch in sweep.launches]
    assert {(keys["model"], keys["engine_args"]["enforce_eager"]) for keys in backends} == {(DEFAULT_MODEL, True)}


def test_the_scenario_and_the_workload_are_selected_as_the_page_shows(tmp_path):
    shutil.copy(ROOT / "examples/steady_backend.py", tmp_path)
    (tmp_path / "burst.py").write_text(python_with("backends.md", "class Burst"))
    (tmp_path / "ramp.py").write_text(python_with("backends.md", "class Ramp"))
    (config,) = blocks("backends.md", "yaml")
    (tmp_path / "mine.yaml").write_text(config)
    results = llm_bench.run("mine", QUIET, config_dir=tmp_path, output_dir=tmp_path / "out", quiet=True)
    assert figure(results, "finish_spread") == 0  # this backend gives all its requests a token at once
    assert results.requests["prompt_tokens"].tolist() == [10, 20, 30, 40]
    typed = shlex.split(blocks("backends.md", "sh")[0].replace("\\\n", ""))[1:]
    (launch,) = compose("default", tmp_path, typed, multirun=False).launches
    assert launch.config["scenario"] == {"_target_": "burst.Burst", "name": "Burst", "size": 4}


@pytest.mark.slow
def test_the_manuals_commands_select_a_backend_and_hold_it_to_the_contract(tmp_path):
    shutil.copy(ROOT / "examples/steady_backend.py", tmp_path)
    (tmp_path / "burst.py").write_text(python_with("backends.md", "class Burst"))
    (tmp_path / "test_steady.py").write_text(python_with("backends.md", "(Contract)"))
    env = os.environ | {"PYTHONPATH": str(ROOT), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    _, contract = (
        subprocess.run(command, shell=True, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True, check=True)
        for command in blocks("backends.md", "sh")
    )
    (summary,) = tmp_path.rglob("summary.csv")
    assert [record.settings for record in llm_bench.read(summary.parent).records.values()] == [{"step_ms": 2}]
    assert "6 passed" in contract.stdout


def test_the_manual_names_every_member_of_a_backend():
    page = (ROOT / "docs/backends.md").read_text()
    members = [name for name in vars(llm_bench.Backend) if not name.startswith("_")]
    assert [name for name in members if not re.search(rf"`(self\.)?{name}[`(]", page)] == []
