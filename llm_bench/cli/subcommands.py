"""The subcommands. Each one's docstring is the first line of its help."""

from __future__ import annotations

import argparse
import dataclasses
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path

from llm_bench.cli.arguments import add_cfg_arguments, add_run_arguments, parse_run_arguments, print_at_end
from llm_bench.cli.run import config_yaml
from llm_bench.errors import UsageError

_EXIT_STATUS = {"pass": 0, "regression": 1, "inconclusive": 3}


def _report(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Rebuild an experiment's tables and report.html from its raw files, or show several side by side."""
    parser.add_argument("folders", metavar="DIR", nargs="+")
    parser.add_argument("--output", metavar="DIR", help="write one page and one set of tables for all of them here")
    _add_across(parser)
    args = parser.parse_intermixed_args(argv)
    from llm_bench.reporting.text import as_text
    from llm_bench.workflows.report import report, summary

    print(as_text(summary(report(*args.folders, output=args.output, across=args.across))))
    return 0


def _history(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Follow each gated figure over many experiments, and find the lasting steps."""
    parser.add_argument("paths", metavar="DIR", nargs="+", help="an experiment, a baseline file, or a folder of them")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME[:STAT]", help="follow these instead")
    parser.add_argument("--output", metavar="DIR", help="default: the folder of experiments, or else this one")
    args = parser.parse_intermixed_args(argv)
    from llm_bench.reporting.text import as_text
    from llm_bench.workflows.history.report import history, summary

    print(as_text(summary(history(*args.paths, output=args.output, metrics=args.metric))))
    return 0


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise UsageError(f"--tolerance {text}: expected a share such as 5% or 0.05") from None


def _add_across(parser: argparse.ArgumentParser) -> None:
    meaning = "give ratios though the sides differ in this: hardware, model, or a key such as workload.path"
    parser.add_argument("--across", action="append", default=[], metavar="WHAT", help=meaning)


def _add_criteria(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--budget-s", type=float, default=600.0, metavar="SECONDS", help="default: 600")
    add_cfg_arguments(parser, "the base's config")
    args = parse_run_arguments(parser, argv)
    from llm_bench.reporting.text import as_text
    from llm_bench.store.manifest import Criteria
    from llm_bench.workflows.gate.report import document
    from llm_bench.workflows.gate.run import compose_gate, run_gate

    criteria = Criteria(*_tolerances(args.tolerance), tuple(args.metric), tuple(args.across))
    gate = compose_gate(args.sides, args.config_name, args.config_dir, args.overrides, criteria, args.budget_s)
    if args.cfg:
        print(config_yaml(gate.sweep, args.cfg, args.package), end="")
        return 0
    comparison, folder = run_gate(gate, args.budget_s, began, causes=False)
    print_at_end(f"{as_text(document(comparison))}\nResults: {folder} (comparison.md, report.html)")
    return _EXIT_STATUS[comparison.verdict]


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
    add_cfg_arguments(parser, "the starting config")
    args = parse_run_arguments(parser, argv)
    from llm_bench.experiment.sweep import Sweep
    from llm_bench.reporting.text import as_text
    from llm_bench.workflows.tune.plan import Options, TunePlan
    from llm_bench.workflows.tune.report import summary
    from llm_bench.workflows.tune.run import run_tune

    options = Options(args.maximize, args.minimize, args.limit, args.launches, args.parallel, args.seed)
    plan = TunePlan(args.config_name, args.config_dir, args.overrides, options)
    if args.cfg:
        print(config_yaml(Sweep.of(plan.cases, [plan.start]), args.cfg, args.package), end="")
        return 0
    tuning = run_tune(plan)
    print_at_end(as_text(summary(tuning)))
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
    from llm_bench.reporting.text import as_text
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
    print(as_text(document(comparison)))
    last = Path(args.candidate or args.base)
    write_comparison(comparison, Path(args.output or (last.parent if last.is_file() else last)))
    return _EXIT_STATUS[comparison.verdict]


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
    "tune": _tune,
    "report": _report,
    "history": _history,
    "compare": _compare,
    "workload": _workload,
    "doctor": _doctor,
}
