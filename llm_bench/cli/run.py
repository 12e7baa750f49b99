"""`llm-bench` with no subcommand: a run or a sweep, with Hydra's flags."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from llm_bench import __version__
from llm_bench.cli.arguments import (
    add_cfg_arguments,
    add_json_argument,
    add_run_arguments,
    only_json_on_stdout,
    parse_run_arguments,
    print_answer,
)
from llm_bench.errors import UsageError

if TYPE_CHECKING:
    from llm_bench.experiment.sweep import Sweep

_INFO_TOPICS = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_COMMANDS = """\
Compare vLLM's engine modes, and catch performance regressions. With no command, it measures a config or a sweep.

commands (each has --help):
  gate KEY=BASE,CANDIDATE   measure both until it is settled whether the candidate is slower
  bisect KEY=V1,...,VN      find the first slower one of some commits, versions or environments
  tune KEY=VALUES...        search for the best settings, and measure their gain over the starting ones
  compare BASE CANDIDATE    the gate's verdict on stored results; or: compare DIR --by KEY
  history DIR...            each gated figure over many experiments, and its lasting steps
  report DIR...             rebuild the tables and report.html; with --output, several experiments on one page
  workload FILE [KEY=VALUE] print a dataset's or trace's requests as CSV
  doctor                    what this machine can run and measure

examples:
  llm-bench --config-name quickstart             vLLM's three modes, on a CPU or a GPU
  llm-bench --config-name modes                  the same, with five launches each
  llm-bench --config-name overhead               the engine's own cost, on a simulated device
  llm-bench backend=openai backend.base_url=http://127.0.0.1:8000 scenario=serve
  llm-bench -m backend.serving_mode=offline,online,server repeat='range(5)' interleave=true

groups (see their keys with --cfg job):
{groups}

exit status: 0 done, 1 a failed run or a regression, 2 bad usage or input, 3 inconclusive
"""


class _RunParser(argparse.ArgumentParser):
    def format_help(self) -> str:
        """Finding the choices imports them all, so it is done only when help is asked for."""
        from llm_bench.config.choices import GROUPS

        groups = "\n".join(f"  {group.name:10} {', '.join(group.choices)}" for group in GROUPS)
        usage, _, options = super().format_help().partition("\n\n")
        return f"{usage}\n\n{_COMMANDS.format(groups=groups)}\n{options}"


def _parser() -> argparse.ArgumentParser:
    parser = _RunParser("llm-bench", usage="%(prog)s [COMMAND] [KEY=VALUE ...] [options]")
    add_run_arguments(parser)
    add_json_argument(parser)
    add_cfg_arguments(parser, "the config")
    parser.add_argument("--run", "-r", action="store_true", help="run, which is the default")
    parser.add_argument("--info", "-i", nargs="?", const="all", choices=_INFO_TOPICS, help="how the config is composed")
    parser.add_argument("--hydra-help", action="store_true", help="Hydra's own groups and flags")
    parser.add_argument("--shell-completion", "-sc", action="store_true", help='eval "$(llm-bench -sc install=bash)"')
    parser.add_argument("--version", action="version", version=f"llm-bench {__version__}")
    return parser


def run(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parse_run_arguments(parser, argv)
    if sum(map(bool, (args.run, args.cfg, args.info, args.shell_completion))) > 1 or (args.run and args.multirun):
        raise UsageError("give only one of --run, --multirun, --cfg, --info and --shell-completion")
    if args.hydra_help or args.shell_completion or args.info:
        _describe(parser, args)
        return 0
    from llm_bench.experiment.sweep import compose

    sweep = compose(args.config_name, args.config_dir, args.overrides, args.multirun, announce=not args.cfg)
    if args.cfg:
        print(config_yaml(sweep, args.cfg, args.package), end="")
        return 0
    from llm_bench.experiment.runner import run_sweep

    with only_json_on_stdout(args):
        results = run_sweep(sweep, causes=False)
    from llm_bench.reporting.experiment import summary

    print_answer(args, summary(results), ok=results.ok, output_dir=results.output_dir, rows=results.wide)
    # The folder may also hold launches of earlier commands, which are not this one's to judge.
    records = [results.records.get(launch.run_id) for launch in sweep.launches]
    return 0 if all(record and record.status.is_complete for record in records) else 1


def _describe(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    from llm_bench.config import hydra_flags
    from llm_bench.config.hydra_api import plain_errors
    from llm_bench.experiment.sweep import compose, open_config

    if args.shell_completion:
        composer = open_config(args.config_name, args.config_dir, [])
        with plain_errors([]):
            hydra_flags.complete(composer, args.overrides)
    elif args.hydra_help:
        print(hydra_flags.hydra_help(open_config(args.config_name, args.config_dir, args.overrides), parser))
    else:
        sweep = compose(args.config_name, args.config_dir, args.overrides, args.multirun)
        firsts = [lines[0] for lines in sweep.composer.axes(args.multirun).values()]
        print(hydra_flags.info(sweep.composer, args.info, firsts, config_yaml(sweep, "job")), end="")


def config_yaml(sweep: Sweep, kind: str, package: str | None = None) -> str:
    """What --cfg prints: the first launch's config or Hydra's own, without secrets."""
    from omegaconf import OmegaConf

    from llm_bench.config.options import refuse_unknown
    from llm_bench.config.secrets import Redactor

    launch = sweep.launches[0]
    hydra = {"hydra": sweep.composer.hydra_node()}
    redactor = Redactor(launch.config | hydra)
    hydra["hydra"]["job"] = redactor.config(hydra["hydra"]["job"])
    shown: Any = {"job": launch.public, "hydra": hydra, "all": hydra | launch.public}[kind]
    path = package.split(".") if package and package != "_global_" else []
    for depth, name in enumerate(path):
        refuse_unknown([name], shown if isinstance(shown, dict) else (), "".join(f"{part}." for part in path[:depth]))
        shown = shown[name]
    text = OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else f"{shown}\n"
    if kind != "job":  # a launcher's script may hold a secret anywhere
        text = "".join(f"{redactor.text(line)}\n" for line in text.splitlines())
    return f"# @package {package}\n{text}" if path and isinstance(shown, dict | list) else text
