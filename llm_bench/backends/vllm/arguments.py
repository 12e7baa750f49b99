"""Engine arguments in vLLM's own types, by the parser of its command line, and as a `vllm serve` command."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from llm_bench.backends.vllm.compat import server_arguments
from llm_bench.config.options import refuse_unknown
from llm_bench.config.secret_names import is_secret
from llm_bench.config.secrets import MASK
from llm_bench.errors import UsageError

_PREFIX = "backend.engine_args."
# vLLM's other switches can be turned off with `--no-`.
_ONLY_ON = ("disable_log_stats", "aggregate_engine_logging", "data_parallel_multi_port_external_lb", "headless", "grpc")


def _parser() -> argparse.ArgumentParser:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return FlexibleArgumentParser()


def _converted(action: argparse.Action | None, value: Any) -> Any:
    """A mapping becomes the config class that vLLM expects, and text such as `8k` its number."""
    if action is None or action.nargs is not None or not isinstance(value, dict | str):
        return value
    if callable(action.type) and action.type is not str:
        try:
            value = action.type(json.dumps(value) if isinstance(value, dict) else value)
        except (argparse.ArgumentTypeError, TypeError, ValueError) as error:
            raise UsageError(f"vLLM refuses {_PREFIX}{action.dest}: {' '.join(str(error).split())}") from None
    if action.choices and value not in action.choices:
        choices = ", ".join(str(choice) for choice in action.choices if choice is not None)
        raise UsageError(f"{_PREFIX}{action.dest}={value} is not one of vLLM's choices: {choices}")
    return value


def _convert_all(parser: argparse.ArgumentParser, args: Mapping[str, Any]) -> dict[str, Any]:
    actions = {action.dest: action for action in parser._actions}
    return {key: _converted(actions.get(key), value) for key, value in args.items()}


def for_engine(args_class: Any, args: Mapping[str, Any]) -> Any:
    """An `EngineArgs` or an `AsyncEngineArgs`."""
    refuse_unknown(args, (field.name for field in dataclasses.fields(args_class)), _PREFIX)
    return args_class(**_convert_all(args_class.add_cli_args(_parser()), args))


def for_server(args: Mapping[str, Any]) -> argparse.Namespace:
    """What `vllm serve` would have parsed."""
    module = server_arguments()
    parser = module.make_arg_parser(_parser())
    namespace = parser.parse_args([])
    refuse_unknown(args, vars(namespace), _PREFIX)
    vars(namespace).update(_convert_all(parser, args))
    module.validate_parsed_serve_args(namespace)
    return namespace


def serve_command(keys: Mapping[str, Any]) -> list[str]:
    """It loads the real weights on a real device, and leaves secrets to the environment."""
    args = keys.get("engine_args") or {}
    public = {name: value for name, value in args.items() if MASK not in str(value) and not is_secret(name, value)}
    flags = [word for name, value in public.items() for word in _flag(name, value)]
    return ["vllm", "serve", str(keys.get("model")), *flags]


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if value is False and name not in _ONLY_ON:
        yield f"--no-{flag}"
    elif value is True:
        yield f"--{flag}"
    elif value is not False and value is not None and value != []:
        yield f"--{flag}"
        items = value if isinstance(value, list) else [value]
        yield from (json.dumps(item) if isinstance(item, dict) else str(item) for item in items)
