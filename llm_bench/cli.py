"""The command line: Hydra's flags for a run, and the subcommands."""

from __future__ import annotations

import argparse
import dataclasses
import io
import math
import os
import re
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from llm_bench import __version__
from llm_bench.errors import BenchError, UsageError
from llm_bench.experiment.screen import write_or_discard

_EXIT_STATUS = {"pass": 0, "regression": 1, "inconclusive": 3}
_ECHO_S = 0.2  # `timeout` sends its signal twice, which must not count as a second Ctrl-C
_MORE = """\
examples:
  llm-bench --config-name quickstart             vLLM offline against online, on a CPU or a GPU
  llm-bench --config-name modes                  all three modes, five launches each
  llm-bench --config-name overhead               the engine's own cost, on a simulated device
  llm-bench backend=openai backend.base_url=http://127.0.0.1:8000 scenario=serve
  llm-bench -m backend.serving_mode=offline,online,server repeat='range(5)' interleave=true

groups (see their keys with --cfg job):
{groups}

subcommands (each has --help):
  gate KEY=BASE,CANDIDATE   measure both until it is settled whether the candidate is slower
  report DIR...             rebuild the tables and report.html; with --output, several experiments on one page
  history DIR...            each gated figure over many experiments, and its lasting steps
  compare BASE CANDIDATE    the same verdict on stored results; or: compare DIR --by KEY
  workload FILE [KEY=VALUE] print a dataset's or trace's requests as CSV
  doctor                    what this machine can run and measure

exit status: 0 done, 1 a failed run or a regression, 2 bad usage or input, 3 inconclusive
"""


class _RunParser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Finding the choices imports them all, so it is done only when help is asked for."""
        from llm_bench.config.choices import GROUPS

        groups = "\n".join(f"  {group.name:10} {', '.join(group.choices)}" for group in GROUPS)
        return f"{super().format_help()}\n{_MORE.format(groups=groups)}"


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config-name", "-cn", default="default", metavar="NAME", help="a packaged config, or your own"
    )
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="the folder of your own configs")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep the keys that have several values")


def _parse_run_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """A stray word may be the value of a mistyped flag or a part of a secret, so errors are careful in repeating it."""
    args, unknown = parser.parse_known_intermixed_args(argv)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        parser.error(f"unrecognized arguments: {flags[0]}")
    earlier = ""
    for override in (*args.overrides, *unknown):
        if "=" not in override and not override.startswith("~"):
            _refuse_stray_word(override, earlier)
        earlier = override
    args.overrides += unknown
    return args


def _refuse_stray_word(word: str, earlier: str) -> NoReturn:
    from llm_bench.config.secret_names import is_secret

    key = earlier.partition("=")[0]
    if is_secret(key, word):
        raise UsageError(f"the word after {key} is not KEY=VALUE. A value with spaces needs quotes: \"{key}='...'\"")
    start = re.sub(r"(?s)([:\s]).+", r"\1...", word)
    raise UsageError(f"{start} is neither KEY=VALUE nor one of the subcommands {', '.join(SUBCOMMANDS)}")


def _print(text: str) -> None:
    """After a long run, whose exit status must not depend on its terminal still being there."""
    write_or_discard(sys.stdout, f"{text}\n")


def _run(argv: Sequence[str]) -> int:
    parser = _RunParser(
        "llm-bench",
        description="Compare vLLM's engine modes, and catch performance regressions. A Hydra application.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_run_arguments(parser)
    parser.add_argument("--cfg", "-c", choices=["job", "hydra"], help="print the config, and run nothing")
    parser.add_argument("--resolve", action="store_true", help=argparse.SUPPRESS)  # Hydra's flag; --cfg always does
    parser.add_argument("--version", action="version", version=f"llm-bench {__version__}")
    args = _parse_run_arguments(parser, argv)
    from llm_bench.experiment.sweep import compose

    sweep = compose(args.config_name, args.config_dir, args.overrides, args.multirun, announce=not args.cfg)
    if args.cfg:
        print(sweep.config_yaml() if args.cfg == "job" else sweep.hydra_yaml(), end="")
        return 0
    from llm_bench.experiment.runner import run_sweep

    results = run_sweep(sweep)
    from llm_bench.reporting.console import as_console_text

    _print(as_console_text(results))
    # The folder may also hold launches of earlier commands, which are not this one's to judge.
    records = [results.records.get(launch.run_id) for launch in sweep.launches]
    return 0 if all(record and record.status.is_complete for record in records) else 1


def _report(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Rebuild an experiment's tables and report.html from its raw files, or show several side by side."""
    parser.add_argument("folders", metavar="DIR", nargs="+")
    parser.add_argument("--output", metavar="DIR", help="write one page and one set of tables for all of them here")
    args = parser.parse_intermixed_args(argv)
    from llm_bench.reporting.console import as_console_text
    from llm_bench.reporting.files import report

    print(as_console_text(report(*args.folders, output=args.output)))
    return 0


def _history(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Follow each gated figure over many experiments, and find the lasting steps."""
    parser.add_argument("paths", metavar="DIR", nargs="+", help="an experiment, a baseline file, or a folder of them")
    parser.add_argument("--metric", action="append", default=[], metavar="NAME[:STAT]", help="follow these instead")
    parser.add_argument("--output", metavar="DIR", help="default: the folder of experiments, or else this one")
    args = parser.parse_intermixed_args(argv)
    from llm_bench.reporting.history import as_console_text, history

    print(as_console_text(history(*args.paths, output=args.output, metrics=args.metric)))
    return 0


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise UsageError(f"--tolerance {text}: expected a share such as 5% or 0.05") from None


def _add_criteria(parser: argparse.ArgumentParser) -> None:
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
    _add_run_arguments(parser)
    _add_criteria(parser)
    parser.add_argument("--budget-s", type=float, default=600.0, metavar="SECONDS", help="default: 600")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the base's config, and run nothing")
    args = _parse_run_arguments(parser, argv)
    from llm_bench.experiment.gate import compose_gate, run_gate
    from llm_bench.reporting.verdicts import as_console_text
    from llm_bench.store.manifest import Criteria

    criteria = Criteria(*_tolerances(args.tolerance), tuple(args.metric))
    gate = compose_gate(args.sides, args.config_name, args.config_dir, args.overrides, criteria)
    if args.cfg:
        print(gate.sweep.config_yaml(), end="")
        return 0
    comparison, folder = run_gate(gate, args.budget_s, began)
    _print(f"{as_console_text(comparison)}\nResults: {folder} (comparison.md, report.html)")
    return _EXIT_STATUS[comparison.verdict]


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
    from llm_bench.analysis.comparison import compare
    from llm_bench.reporting.files import write_comparison
    from llm_bench.reporting.verdicts import as_console_text

    comparison = compare(
        args.base,
        args.candidate,
        by=args.by,
        baseline=args.baseline,
        tolerance=tolerance,
        tolerances=tolerances,
        metrics=args.metric,
    )
    print(as_console_text(comparison))
    last = Path(args.candidate or args.base)
    write_comparison(comparison, Path(args.output or (last.parent if last.is_file() else last)))
    return _EXIT_STATUS[comparison.verdict]


def _workload(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Print a dataset's or trace's requests as CSV, and a summary on standard error."""
    parser.usage = "%(prog)s [FILE] [KEY=VALUE ...] [options]"
    _add_run_arguments(parser)
    parser.add_argument("--model", help="a hub id or folder, whose tokenizer counts the texts (default: backend.model)")
    parser.add_argument("--time-unit", choices=["s", "ms"], help="of a time column whose name does not say")
    words = parser.parse_known_intermixed_args(argv)[0].overrides
    path = next((word for word in words if os.path.exists(word) or not re.match(r"~[\w.]+$|[+~\w./@-]+=", word)), None)
    others = list(argv)
    if path:
        others.remove(path)
    args = _parse_run_arguments(parser, others)
    from llm_bench.workloads.file import File
    from llm_bench.workloads.listing import Target, print_workload

    if args.overrides or args.config_dir or args.config_name != "default":
        from llm_bench.experiment.preview import configured_workload

        workload, target = configured_workload(path, args.config_name, args.config_dir, args.overrides, args.multirun)
    elif path:
        workload, target = File(path=path), None
    else:
        parser.error("give a FILE, or a config or overrides that name one")
    workload.time_unit = args.time_unit or workload.time_unit
    if args.model:
        target = dataclasses.replace(target, name=args.model, may_be_missing=False) if target else Target(args.model)
    print_workload(workload, target)
    return 0


def _doctor(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    """Say what this machine can run and measure, and what to install or permit for the rest."""
    parser.parse_args(argv)
    from llm_bench.doctor import diagnose

    print(diagnose())
    return 0


SUBCOMMANDS = {
    "gate": _gate,
    "report": _report,
    "history": _history,
    "compare": _compare,
    "workload": _workload,
    "doctor": _doctor,
}


def execute(argv: Sequence[str]) -> int:
    try:
        if argv and (command := SUBCOMMANDS.get(argv[0])):
            return command(argparse.ArgumentParser(f"llm-bench {argv[0]}", description=command.__doc__), argv[1:])
        return _run(argv)
    except BenchError as error:
        write_or_discard(sys.stderr, f"llm-bench: {error}\n")
        return 2 if isinstance(error, UsageError) else 1


def main() -> NoReturn:
    received, received_at = signal.SIGINT.value, -math.inf

    def interrupt(number: int, frame: Any) -> None:
        nonlocal received, received_at
        if time.monotonic() - received_at > _ECHO_S:
            received, received_at = number, time.monotonic()
            raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # Findings quote a file's own names, which the locale may lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = execute(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        status = 128 + received
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 128 + signal.SIGPIPE
    sys.exit(status)
