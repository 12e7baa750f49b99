"""For each step to the worse, the command that finds its commit."""

from __future__ import annotations

import re
import shlex

from llm_bench.config.overrides import key_of, spelled
from llm_bench.reporting.document import Code
from llm_bench.reporting.setup import overrides_of
from llm_bench.store.manifest import Criteria
from llm_bench.store.run_record import RunRecord
from llm_bench.workflows.history.answer import leading_changes
from llm_bench.workflows.history.change_points import ChangeKind
from llm_bench.workflows.history.series import Change, Trends

_NOT_OF_A_GATE = ("-m", "repeat", "resume", "interleave", "tags.commit", "backend.python")
_REVISION = re.compile(r"\w[\w.+/-]*", re.ASCII)


def bisect_lines(trends: Trends) -> list[Code]:
    steps = [each for each in leading_changes(trends) if each.kind == ChangeKind.STEP and each.is_worse and each.before]
    return [_line(step) for step in steps]


def _line(change: Change) -> Code:
    assert change.before and change.figure and change.step
    old, new, key, record = change.before.commit, change.first.commit, change.figure.key, change.first.case.record
    if old and new and old != new and _REVISION.fullmatch(old) and _REVISION.fullmatch(new):
        values, how = f"tags.commit={old},$(git rev-list --reverse --first-parent {old}..{new} | paste -sd,)", ""
    else:
        values, how = "tags.commit=OLDEST,...,NEWEST", "list what lies between the two experiments, "
    how += "write a build.sh that installs COMMIT into envs/COMMIT"
    words = ["backend.python=envs/${tags.commit}/bin/python", "--prepare", "./build.sh {}", *_arguments(record)]
    if record.is_from_command:
        how, words = f"{how}, let backend.command start envs/${{tags.commit}}", words[1:]
    elif record.is_remote:
        values, how = "backend.base_url=OLDEST,...,NEWEST", "serve each version at a URL of its own"
        words = [word for word in _arguments(record) if key_of(word) != "backend.base_url"]
    words += ["--metric", f"{key.metric}:{key.stat}".removesuffix(":value")]
    if (tolerance := abs(change.step.ratio - 1) / 2) < Criteria().tolerance:
        words += ["--tolerance", f"{tolerance * 100:.2g}%"]
    where = " this in the checkout that has the commits" if "$(git" in values else ""
    introduction = f"To find the commit behind {change.first.experiment.name}, {how}, and run{where}:"
    return Code(f"llm-bench bisect {values} {shlex.join(words)}", introduction)


def _arguments(record: RunRecord) -> list[str]:
    """Those of the command that measured it, for this one case."""
    words = shlex.split(record.command or "")[1:]
    if not record.command or words[:1] in (["gate"], ["tune"]):
        words = overrides_of([record])
    swept = {
        key: record.config[key]["name"] if isinstance(record.config.get(key), dict) else spelled(record.value_of(key))
        for key in record.swept
        if record.has_key(key)
    }
    kept = [word for word in words if key_of(word) not in record.swept]
    return [word for word in (*kept, *map("=".join, swept.items())) if key_of(word) not in _NOT_OF_A_GATE]
