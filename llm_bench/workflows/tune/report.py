"""A search's files, its page, and what it prints."""

from __future__ import annotations

import copy
import functools
import operator
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from llm_bench.analysis.names import short_keys
from llm_bench.analysis.results.overview import Overview
from llm_bench.analysis.results.results import Results
from llm_bench.config.choices import BACKEND, GROUPS
from llm_bench.config.hydra_keys import is_variable
from llm_bench.config.options import defaults
from llm_bench.config.schema import Root
from llm_bench.config.secret_names import REFERENCE
from llm_bench.config.secrets import MASK
from llm_bench.records import Selector
from llm_bench.reporting import notices, setup
from llm_bench.reporting.document import (
    Answer,
    Block,
    Code,
    Definitions,
    Document,
    Failures,
    Findings,
    Footer,
    Heading,
    Links,
    Notice,
    PageSection,
    Paragraph,
    Table,
)
from llm_bench.reporting.figures import in_brackets, method_marks
from llm_bench.reporting.files import write_page
from llm_bench.reporting.numbers import show
from llm_bench.reporting.text import wrapped
from llm_bench.store.csv_file import write_csv
from llm_bench.store.layout import BEST, CONFIRMATION, SERVE_SCRIPT, TUNING_TABLE
from llm_bench.store.run_record import RunRecord
from llm_bench.store.text_files import write_atomically
from llm_bench.workflows.tune.answer import about_the_search, answer, failures, value_text
from llm_bench.workflows.tune.charts import charts
from llm_bench.workflows.tune.result import SettingResult, Tuning, read_tuning
from llm_bench.workflows.tune.state import TuningRecord

_CONSOLE_ROWS = 5
_PAGE_ROWS = 500
_FORECASTS = "Each row is a forecast."
_LUCK = "Each row is one launch, so the best of them are partly luck."


def write(search: Results) -> None:
    """In place of the usual page, which would name the luckiest launch as the best."""
    tuning = read_tuning(search)
    folder, record = tuning.output_dir, _chosen_record(tuning)
    write_csv(tuning.table, folder / TUNING_TABLE)
    line = _serve_line(tuning)
    texts = {
        BEST: best_yaml(record, tuning.record, answer(tuning)) if record else "",
        SERVE_SCRIPT: f"{line}\n" if line else "",
    }
    for name, text in texts.items():
        if text:
            write_atomically(folder / name, text)
        else:  # an earlier answer must not pass for this one
            (folder / name).unlink(missing_ok=True)
    write_page(_page(tuning), folder / "report.html")


def _chosen_record(tuning: Tuning) -> RunRecord | None:
    """Its config lacks the searched keys that did nothing, and that might do something on another device."""
    chosen = tuning.chosen and tuning.as_measured(tuning.chosen)
    if not (chosen and chosen.score.record):
        return None
    record = copy.deepcopy(chosen.score.record)
    for key in chosen.setting:
        if record.has_key(key) and not chosen.uses(key):
            *path, name = key.split(".")
            functools.reduce(operator.getitem, path, record.config).pop(name, None)
    return record


def _serve_line(tuning: Tuning) -> str:
    record = _chosen_record(tuning)
    return serve_line(record, tuning.record) if record else ""


def _about_serving(tuning: Tuning) -> str:
    assert tuning.chosen and tuning.chosen.score.record
    backend = tuning.chosen.score.record.config["backend"]
    if (mode := backend.get("serving_mode")) != "server":
        return f"These engine settings were measured in {mode} mode. As a server, they are:"
    return f"To serve it, run {backend['replicas']} of:" if backend.get("replicas", 1) > 1 else "To serve it:"


def _ranked(tuning: Tuning) -> list[SettingResult]:
    """From the best to the worst, and then those with no result."""
    measured = [entry for entry in tuning.entries if entry.score.is_measured]
    measured.sort(key=lambda entry: (bool(entry.score.why), -entry.score.merit))
    return [*measured, *(entry for entry in tuning.entries if not entry.score.is_measured)]


def _table(tuning: Tuning, entries: list[SettingResult], with_reasons: bool) -> Table:
    limits = {limit.selector: limit for limit in tuning.goal.limits}
    headings: dict[Selector, str] = {}
    mixed: set[Selector] = set()  # their settings differ in the method, so each cell says its own
    for selector in (*tuning.goal.selectors, *tuning.trade_off):
        if known := [cell for entry in entries if entry.score.has_figures and (cell := entry.score.figure(selector))]:
            heading = known[0].key.name + in_brackets(method_marks(known))
            if heading not in headings.values():
                headings[selector] = heading
            if len({cell.method for cell in known}) > 1:
                mixed.add(selector)

    def text(entry: SettingResult, selector: Selector) -> str:
        own = entry.score.figure(selector, None if selector == tuning.goal.selector else limits.get(selector))
        if own is None or not entry.score.has_figures:
            return ""
        return show(own.value, own.metric.unit) + in_brackets(method_marks([own]) if selector in mixed else [])

    rows = []
    for entry in entries:
        role = "best tried" if entry is tuning.winner and not tuning.has_won else tuning.role_of(entry)
        status = entry.score.status.replace("_", " ") if entry.score.why else ""
        remark = f"{status}: {entry.score.why}" if status and with_reasons else status
        rows.append(
            [role, *(value_text(entry, key) for key in tuning.keys), *(text(entry, each) for each in headings), remark]
        )
    names = ["", *short_keys(tuning.keys).values(), *headings.values(), ""]
    return Table(list(map(Heading, names)), rows, notes=[_FORECASTS if tuning.is_forecast else _LUCK])


def _remarks(tuning: Tuning) -> list[Notice]:
    """Of the launches that the answer rests on."""
    return notices.remarks(Overview(tuning.experiments[-1]))


def _serving(tuning: Tuning) -> list[Block]:
    line = _serve_line(tuning)
    return [Code(line, _about_serving(tuning), "serve")] if line else []


def summary(tuning: Tuning) -> Document:
    shown = [entry for place, entry in enumerate(_ranked(tuning)) if place < _CONSOLE_ROWS or entry is tuning.start]
    files = [TUNING_TABLE, *([BEST] if tuning.chosen else []), "report.html"]
    blocks: list[Block] = [
        Answer(answer(tuning)),
        *_serving(tuning),
        Paragraph(" ".join(about_the_search(tuning))),
        _table(tuning, shown, with_reasons=False),
        Findings(_remarks(tuning)),
        Footer(f"Results: {tuning.output_dir} ({', '.join(files)})"),
    ]
    return Document(tuning.output_dir.resolve().name, blocks)


def _page(tuning: Tuning) -> Document:
    drawn, remarks = charts(tuning), _remarks(tuning)
    models = ", ".join(dict.fromkeys(str(record.model) for record in tuning.search.records.values() if record.model))
    blocks: list[Block] = [
        Paragraph(f"A search for the best settings{models and ' of '}{models}", "quiet"),
        Failures(failures(tuning)),
        Answer(answer(tuning)),
        notices.pointer_to_warnings(remarks),
        *drawn[:1],
        *_serving(tuning),
        Paragraph(" ".join(about_the_search(tuning))),
    ]
    selectors = (*tuning.goal.selectors, *tuning.trade_off)
    shown = [cell.metric for entry in tuning.entries for cell in map(entry.score.figure, selectors) if cell]
    names = [TUNING_TABLE, BEST, SERVE_SCRIPT, f"{CONFIRMATION}/report.html", "runs.csv", "summary.csv", "checks.csv"]
    files = Links({name: name for name in names if (tuning.output_dir / name).exists()})
    every_finding = Paragraph("checks.csv has those of every launch of the search.", "quiet")
    failed = [notice for results in tuning.experiments for notice in notices.failures(Overview(results))]
    sections = [
        *(PageSection.of_chart(chart, chart.id in ("effects", "trade-off")) for chart in drawn[1:]),
        PageSection("settings", "Settings tried", [_table(tuning, _ranked(tuning)[:_PAGE_ROWS], with_reasons=True)]),
        PageSection("findings", "Findings", [Findings([*failed, *remarks]), every_finding]),
        PageSection("definitions", "Definitions", [Definitions(list(dict.fromkeys(shown)))]),
        PageSection("files", "Files and command", [files, *setup.commands(tuning.search)]),
    ]
    return Document(tuning.output_dir.resolve().name, blocks, sections)


def best_yaml(record: RunRecord, search: TuningRecord, answer: Sequence[str]) -> str:
    """A config that needs no other file of the user's, and lists only what differs from the defaults."""
    config = record.config
    chosen: list[Any] = ["llm_bench_schema"]
    own: dict[str, Any] = {}
    hydra: dict[str, Any] = {"job": {"env_set": search.variables}} if search.variables else {}
    for group in GROUPS:
        if choice := group.with_target(config[group.name]["_target_"]):
            chosen.append({group.name: choice.name})
        else:  # a user's class is looked for where it was found
            hydra["searchpath"] = [f"file://{path}" for path in search.import_paths]
        own[group.name] = _unlike(config[group.name], group.default_node(choice) if choice else {})
    if record.setting("device") == "cpu" and "engine_args" in config["backend"]:  # the default there is true
        own["backend"]["engine_args"] = {"enforce_eager": None, **config["backend"]["engine_args"]}
    own |= {key: _unlike(config[key], defaults(Root)[key]) for key in ("meters", "limits")}
    content = _runnable({key: node for key, node in (own | {"hydra": hydra}).items() if node}, search.secrets)
    text = OmegaConf.to_yaml({"defaults": [*chosen, "_self_"], **content})
    remarks = [*answer, "Give each ??? its secret on the command line."] if "???" in text else answer
    return "".join(f"# {line}\n" for line in wrapped([" ".join(remarks)])) + text


def _unlike(node: Mapping[str, Any], default: Mapping[str, Any]) -> dict[str, Any]:
    changed = {key: value for key, value in node.items() if key not in default or value != default[key]}
    return {
        key: _unlike(value, default[key]) if isinstance(value, dict) and isinstance(default.get(key), dict) else value
        for key, value in changed.items()
    }


def _runnable(value: Any, secrets: Mapping[str, str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _runnable(inner, secrets, f"{key}.{name}".lstrip(".")) for name, inner in value.items()}
    if MASK in str(value):
        return secrets.get(key, "???")
    if isinstance(value, list):
        return [_runnable(inner, secrets, key) for inner in value]
    return re.sub(rf"(?!{REFERENCE.pattern})\$\{{", r"\\${", value) if isinstance(value, str) else value


def serve_line(record: RunRecord, search: TuningRecord) -> str:
    """Nothing if the backend has no server of its own."""
    words = BACKEND.options_class(record.config["backend"]).serve_command(record.config["backend"])
    variables = {name: value for name, value in search.variables.items() if is_variable(name) and MASK not in value}
    settings = [f"{name}={_for_shell(value)}" for name, value in variables.items()]
    return " ".join([*settings, *map(_for_shell, words)]) if words else ""


def _for_shell(word: str) -> str:
    """Quoted, and with the shell's own spelling of each variable."""
    parts = enumerate(REFERENCE.split(word))
    return "".join(f'"${{{part}}}"' if place % 2 else shlex.quote(part) for place, part in parts if part) or "''"
