"""The flags and overrides of every command that composes a config."""

from __future__ import annotations

import argparse
import contextlib
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from llm_bench.errors import UsageError
from llm_bench.experiment.screen import write_or_discard

if TYPE_CHECKING:
    from llm_bench.reporting.document import Document

_SUBCOMMANDS = "gate, bisect, tune, report, history, compare, workload, doctor"


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides")
    parser.add_argument(
        "--config-name", "-cn", default="default", metavar="NAME", help="a packaged config, or your own"
    )
    parser.add_argument("--config-dir", "-cd", metavar="DIR", help="the folder of your own configs")
    parser.add_argument("--config-path", "-cp", metavar="DIR", help="the same as --config-dir")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep the keys that have several values")


def add_cfg_arguments(parser: argparse.ArgumentParser, what: str) -> None:
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help=f"print {what}, and run nothing")
    parser.add_argument("--package", "-p", metavar="KEY", help="with --cfg, print only this part")
    parser.add_argument("--resolve", action="store_true", help="with --cfg, which always resolves the job's keys")


def parse_run_arguments(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    """A stray word may be the value of a mistyped flag or a part of a secret, so errors are careful in repeating it."""
    args, unknown = parser.parse_known_intermixed_args(argv)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        from llm_bench.config.hints import about_flag

        raise UsageError(about_flag(flags[0]))
    earlier = ""
    for override in (*args.overrides, *unknown):
        if "=" not in override and not override.startswith("~"):
            _refuse_stray_word(override, earlier)
        earlier = override
    args.overrides += unknown
    if args.config_dir and args.config_path:
        raise UsageError("give --config-dir or --config-path. List further folders in hydra.searchpath, as file://DIR.")
    args.config_dir = args.config_dir or args.config_path
    for flag in ("package", "resolve"):
        if getattr(args, flag, None) and not args.cfg:
            raise UsageError(f"--{flag} needs --cfg job")
    return args


def _refuse_stray_word(word: str, earlier: str) -> NoReturn:
    from llm_bench.config.secret_names import is_secret

    key, _, value = earlier.partition("=")
    if value.startswith(("{", "[")):
        raise UsageError(f"the shell has split the value of {key}. Put quotes around all of it: '{key}={value[0]}...'")
    if is_secret(key, word):
        raise UsageError(f"the word after {key} is not KEY=VALUE. A value with spaces needs quotes: \"{key}='...'\"")
    if word.lower().endswith((".yaml", ".yml")):
        raise UsageError(f"to run {word}, use --config-dir {Path(word).parent} --config-name {Path(word).stem}")
    start = re.sub(r"(?s)([:\s]).+", r"\1...", word)
    raise UsageError(f"{start} is neither KEY=VALUE nor one of the subcommands {_SUBCOMMANDS}")


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the answer and the figures as JSON")


def print_answer(args: argparse.Namespace, content: Document, **fields: Any) -> None:
    """`fields` are for --json. After a long run, the exit status must not depend on the terminal still being there."""
    from llm_bench.reporting.json_output import as_json
    from llm_bench.reporting.text import as_text

    write_or_discard(sys.stdout, f"{as_json(content, fields) if args.json else as_text(content)}\n")


def only_json_on_stdout(args: argparse.Namespace) -> contextlib.AbstractContextManager[object]:
    return contextlib.redirect_stdout(sys.stderr) if args.json else contextlib.nullcontext()
