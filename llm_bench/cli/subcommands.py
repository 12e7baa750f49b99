"""The subcommands. Each one's docstring is the first line of its help."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llm_bench.cli.arguments import (
    add_cfg_arguments,
    add_json_argument,
    add_run_arguments,
    only_json_on_stdout,
    parse_run_arguments,
    print_answer,
)
from llm_bench.cli.run import config_yaml
from llm_bench.errors import UsageError

if TYPE_CHECKING:
    from llm_bench.reporting.document import Document
    from llm_bench.workflows.gate.bisect.report import Bisection
    from llm_bench.workflows.gate.comparison import Comparison

_EXIT_STATUS = {"pass": 0, "regression": 1, "inconclusive": 3}


def _report(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Rebuild an experiment's tables and report.html from its raw files, or show several side by side."""
    parser.add_argument("folders", metavar="DIR", nargs="+", help="and percentiles=[50,75,99.9] for other statistics")
    parser.add_argument("--output", metavar="DIR", help="write one page and one set of tables for all of them here")
    _add_across(parser)
    add_json_argument(parser)
    args = parser.parse_intermixed_args(argv)
    from llm_bench.config.hydra_api import plain_errors
    from llm_bench.config.hydra_grammar import parsed_override
    from llm_bench.store.layout import BISECTION
    from llm_bench.workflows.gate.bisect.report import write_bisection
    from llm_bench.workflows.report import report, summary

    chosen = [word for word in args.folders if word.startswith("percentiles=")]
    if not (folders := [word for word in args.folders if word not in chosen]):
        parser.error("give a DIR")
    if not (folders[1:] or args.output) and Path(folders[0], BISECTION).is_file():
        _print_bisection(args, write_bisection(Path(folders[0])))
        return 0
    if chosen and not chosen[-1].endswith("]"):
        parser.error("write the percentiles as a list, such as percentiles=[50,99]")
    with plain_errors(chosen):
        percentiles = parsed_override(chosen[-1]).value() if chosen else None
    results = report(*folders, output=args.output, across=args.across, percentiles=percentiles)
    print_answer(args, summary(results), ok=results.ok, output_dir=results.output_dir, rows=results.wide)
    return 0


def _history(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Follow each gated figure over many experiments, and find the lasting steps."""
    parser.add_argument("paths", metavar="DIR", nargs="+", help="an experiment, a baseline file, or a folder of them")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME[:STAT]", help="follow these instead")
    parser.add_argument("--output", metavar="DIR", help="default: the folder of experiments, or else this one")
    add_json_argument(parser)
    args = parser.parse_intermixed_args(argv)
    from llm_bench.workflows.history.report import history, summary

    found = history(*args.paths, output=args.output, metrics=args.metric)
    print_answer(args, summary(found), output_dir=found.output_dir, rows=found.table, changes=found.changes)
    return 0


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise UsageError(f"--tolerance {text}: expected a share such as 5% or 0.05") from None


def _add_across(parser: argparse.ArgumentParser) -> None:
    meaning = "give ratios though the sides differ in this: hardware, model, or a key such as workload.path"
    parser.add_argument("--across", action="append", default=[], metavar="WHAT", help=meaning)


def _seconds(text: str) -> float:
    from llm_bench.config.times import in_unit

    seconds = in_unit(text, "s", "--budget-s")
    return float(text) if seconds is None else seconds


def _add_criteria(parser: argparse.ArgumentParser) -> None:
    add_json_argument(parser)
    _add_across(parser)
    parser.add_argument("--tolerance", action="append", default=[], metavar="[METRIC=]SHARE", help="default: 5%%")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME[:STAT]", help="gate these instead")


def _tolerances(options: Sequence[str]) -> tuple[float, dict[str, float]]:
    """The general tolerance, and those of single metrics."""
    shares = {name: _share(text) for name, _, text in (option.rpartition("=") for option in options)}
    return shares.pop("", 0.05), shares


def _gate(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Measure a base and a candidate until it is settled whether the candidate is slower. Exits as compare does."""
    began = time.monotonic()
    parser.add_argument("sides", metavar="KEY=BASE,CANDIDATE", help="the key that the two differ in, and its values")
    add_run_arguments(parser)
    _add_criteria(parser)
    parser.add_argument("--budget-s", type=_seconds, default=600.0, metavar="TIME", help="default: 10min")
    add_cfg_arguments(parser, "the base's config")
    args = parse_run_arguments(parser, argv)
    from llm_bench.store.manifest import Criteria
    from llm_bench.workflows.gate.report import summary
    from llm_bench.workflows.gate.run import compose_gate, run_gate

    criteria = Criteria(*_tolerances(args.tolerance), tuple(args.metric), tuple(args.across))
    gate = compose_gate(args.sides, args.config_name, args.config_dir, args.overrides, criteria, args.budget_s)
    if args.cfg:
        print(config_yaml(gate.sweep, args.cfg, args.package), end="")
        return 0
    comparison = run_gate(gate, args.budget_s, began, causes=False)
    return _print_comparison(args, summary(comparison), comparison, comparison.experiments[0].output_dir)


def _print_comparison(args: argparse.Namespace, content: Document, comparison: Comparison, folder: Path) -> int:
    """Returns the exit status. The rows are those of the candidate's experiment."""
    tables = {"rows": comparison.experiments[-1].wide, "comparison": comparison.table}
    print_answer(args, content, verdict=comparison.verdict, output_dir=folder, **tables)
    return _EXIT_STATUS[comparison.verdict]


def _bisect(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Find the first slower one of an ordered list of values: exit 0 if it is confirmed, and 3 if none is named."""
    parser.add_argument("values", metavar="KEY=V1,...,VN", help="from a good value to a bad one")
    add_run_arguments(parser)
    parser.add_argument("--prepare", metavar="'COMMAND {}'", help="builds a value when it is first needed")
    _add_criteria(parser)
    parser.add_argument(
        "--budget-s", type=_seconds, default=600.0, metavar="TIME", help="of each gate (default: 10min)"
    )
    add_cfg_arguments(parser, "the first value's config")
    args = parse_run_arguments(parser, argv)
    from llm_bench.store.manifest import Criteria
    from llm_bench.workflows.gate.bisect.plan import BisectPlan
    from llm_bench.workflows.gate.bisect.run import run_bisection

    criteria = Criteria(*_tolerances(args.tolerance), tuple(args.metric), tuple(args.across))
    config = args.config_name, args.config_dir, args.overrides
    plan = BisectPlan(args.values, *config, criteria, args.budget_s, args.prepare)
    if args.cfg:
        print(config_yaml(plan.sweep(0), args.cfg, args.package), end="")
        return 0
    _print_bisection(args, found := run_bisection(plan))
    return _EXIT_STATUS["inconclusive"] if found.first_bad is None else 0


def _print_bisection(args: argparse.Namespace, found: Bisection) -> None:
    from llm_bench.workflows.gate.bisect.report import summary

    fields = {"first_bad": found.first_bad, "suspects": found.suspects}
    print_answer(args, summary(found), **fields, output_dir=found.output_dir, rows=found.table)


def _tune(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Search the keys that have several values for the best settings, and measure their gain over the starting ones."""
    add_run_arguments(parser)
    parser.add_argument("--maximize", metavar="METRIC[:STAT]", help="what to make as high as it can be")
    parser.add_argument("--minimize", metavar="METRIC[:STAT]", help="or as low")
    parser.add_argument("--limit", action="append", default=[], metavar="LIMIT", help="such as 'ttft:p99<=0.5'")
    parser.add_argument(
        "--launches", type=int, metavar="N", help="the most for the search (default: 30, or 200 forecasts)"
    )
    parser.add_argument("--parallel", type=int, metavar="N", help="launches at once on a cluster (default: 4)")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="of the search (default: 0)")
    add_json_argument(parser)
    add_cfg_arguments(parser, "the starting config")
    args = parse_run_arguments(parser, argv)
    from llm_bench.experiment.sweep import Sweep
    from llm_bench.workflows.tune.plan import Options, TunePlan
    from llm_bench.workflows.tune.report import summary
    from llm_bench.workflows.tune.run import run_tune

    options = Options(args.maximize, args.minimize, args.limit, args.launches, args.parallel, args.seed)
    plan = TunePlan(args.config_name, args.config_dir, args.overrides, options)
    if args.cfg:
        print(config_yaml(Sweep.of(plan.cases, [plan.start]), args.cfg, args.package), end="")
        return 0
    with only_json_on_stdout(args):
        tuning = run_tune(plan)
    fields = {"verdict": tuning.verdict, "best": tuning.best, "output_dir": tuning.output_dir}
    print_answer(args, summary(tuning), **fields, rows=tuning.experiments[-1].wide, settings=tuning.table)
    return 0 if tuning.chosen and any(entry.score.is_measured for entry in tuning.others) else 1


def _compare(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Say whether the candidate is slower than the base: exit 0 for a pass, 1 for a regression, 3 if inconclusive."""
    parser.add_argument("base", metavar="BASE", help="an experiment's folder, or its baseline.json")
    parser.add_argument("candidate", metavar="CANDIDATE", nargs="?")
    parser.add_argument("--by", metavar="KEY", help="compare the values of this swept key, inside one experiment")
    parser.add_argument("--baseline", metavar="VALUE", help="with --by, the base's value (default: the first)")
    _add_criteria(parser)
    parser.add_argument("--output", metavar="DIR", help="for comparison.csv, .md and .xml (default: the candidate)")
    args = parser.parse_intermixed_args(argv)
    tolerance, tolerances = _tolerances(args.tolerance)
    from llm_bench.workflows.gate.comparison import compare
    from llm_bench.workflows.gate.report import document, write_comparison

    comparison = compare(
        args.base,
        args.candidate,
        by=args.by,
        baseline=args.baseline,
        tolerance=tolerance,
        tolerances=tolerances,
        metrics=args.metric,
        across=args.across,
    )
    last = Path(args.candidate or args.base)
    folder = Path(args.output or (last.parent if last.is_file() else last))
    status = _print_comparison(args, document(comparison), comparison, folder)
    write_comparison(comparison, folder)
    return status


def _workload(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Print a dataset's or trace's requests as CSV, and a summary on standard error."""
    parser.usage = "%(prog)s [FILE] [KEY=VALUE ...] [options]"
    add_run_arguments(parser)
    parser.add_argument("--model", help="a hub id or folder, whose tokenizer counts the texts (default: backend.model)")
    parser.add_argument(
        "--time-unit",
        choices=["s", "ms", "us", "ns"],
        help="of a time column whose name does not say",
    )
    words = parser.parse_known_intermixed_args(argv)[0].overrides
    path = next((word for word in words if os.path.exists(word) or not re.match(r"~[\w.]+$|[+~\w./@-]+=", word)), None)
    others = list(argv)
    if path:
        others.remove(path)
    args = parse_run_arguments(parser, others)
    from llm_bench.workloads.file import File
    from llm_bench.workloads.listing import Tokenizing, print_workload

    if args.overrides or args.config_dir or args.config_name != "default":
        from llm_bench.experiment.preview import configured_workload

        workload, tokenizing = configured_workload(
            path, args.config_name, args.config_dir, args.overrides, args.multirun
        )
    elif path:
        workload, tokenizing = File(path=path), Tokenizing(None)
    else:
        parser.error("give a FILE, or a config or overrides that name one")
    workload.time_unit = args.time_unit or workload.time_unit
    if args.model:
        tokenizing = dataclasses.replace(tokenizing, name=args.model, may_be_missing=False, engine=None)
    print_workload(workload, tokenizing)
    return 0


def _doctor(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Say what this machine can run and measure, and what to install or permit for the rest."""
    parser.parse_args(argv)
    from llm_bench.doctor import diagnose

    print(diagnose())
    return 0


SUBCOMMANDS = {
    "gate": _gate,
    "bisect": _bisect,
    "tune": _tune,
    "report": _report,
    "history": _history,
    "compare": _compare,
    "workload": _workload,
    "doctor": _doctor,
}
