"""What to type instead of another tool's flag, or of a key that belongs somewhere else."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import NoReturn

from llm_bench.config.choices import GROUPS, Choice, Group
from llm_bench.config.meters import Meters
from llm_bench.errors import UsageError

# The names of `vllm bench`, guidellm, aiperf and optimum-benchmark. docs/equivalents.md has more about them.
_OF_OTHER_TOOLS = {
    "num_prompts request_count max_requests": "scenario=serve scenario.num_requests=N",
    "request_rate": "scenario=serve scenario.rate=N",
    "max_concurrency": "scenario=serve scenario.concurrency=N",
    "goodput slo": "scenario=serve scenario.slo.ttft=500ms",
    "metric_percentiles": "percentiles=[50,99]",
    "duration max_seconds": "scenario.duration_s=SECONDS",
    "num_iters": "scenario.iterations=N",
    "num_iters_warmup num_warmups warmup_runs": "scenario.warmup=N",
    "random_input_len sequence_length isl": "workload.input_len=N",
    "random_output_len max_new_tokens max_tokens osl generate_kwargs": "workload.output_len=N",
    "input_shapes": "scenario.batch_size=N workload.input_len=N",
    "dataset dataset_name dataset_path data input_file": "workload=file workload.path=FILE",
    "url target host port": "backend=openai backend.base_url=URL",
    "backend": "backend=openai for a running server, or backend=vllm",
    "mode async_engine": "backend.serving_mode=offline, online or server",
    "result_dir output": "output_dir=DIR",
    "config": "--config-dir DIR --config-name NAME",
    "top_k min_p repetition_penalty stop": "workload.params.{name}=VALUE",
    "max_num_seqs max_num_batched_tokens max_model_len tensor_parallel_size pipeline_parallel_size data_parallel_size "
    "gpu_memory_utilization quantization dtype kv_cache_dtype enforce_eager enable_prefix_caching speculative_config "
    "compilation_config trust_remote_code": "backend.engine_args.{name}=VALUE",
}
_INSTEAD = {name: text.format(name=name) for names, text in _OF_OTHER_TOOLS.items() for name in names.split()}


def _having(group: Group, name: str) -> list[str]:
    return [choice.name for choice in group.choices.values() if name in choice.keys]


def instead_of(name: str) -> str:
    """The overrides that set what `name` stands for. Nothing if it is not known."""
    if name in _INSTEAD:
        return _INSTEAD[name]
    for group in GROUPS:
        if name == group.name:
            return f"{name}=NAME"
    for group in reversed(GROUPS):
        if choices := _having(group, name):
            chosen = "" if group.default in choices else f"{group.name}={_likeliest(choices)} "
            return f"{chosen}{group.name}.{name}=VALUE"
    if name in {field.name for field in dataclasses.fields(Meters)}:
        return f"meters.{name}=VALUE"
    return f"{name}=VALUE" if name in ("output_dir", "repeat", "interleave", "resume", "percentiles") else ""


def _likeliest(choices: list[str]) -> str:
    return next((name for name in ("serve", "openai") if name in choices), choices[0])


def about_flag(flag: str) -> str:
    name = flag.lstrip("-").replace("-", "_")
    if name == "experimental_rerun":
        return f"{flag} is not supported. The same command resumes an experiment, and resume=false measures it again."
    if instead := instead_of(name):
        return f"there is no flag {flag}. Write {instead}"
    return f"there is no flag {flag}. Settings are KEY=VALUE, and an engine's go in backend.engine_args. See --help."


def refuse_misplaced_at_top(keys: Iterable[str]) -> None:
    """`keys` are unknown."""
    for key in keys:
        if instead := instead_of(str(key)):
            raise UsageError(f"unknown key {key}. Write {instead}")


def refuse_misplaced(group: Group, choice: Choice, keys: Iterable[str]) -> None:
    """For the keys of one group. Any other unknown key is left to be taken for a misspelling."""
    own = choice.keys
    for key in keys:
        if key in own:
            continue
        unknown = f"unknown key {group.name}.{key}"
        instead = instead_of(str(key))
        is_of_engine = instead.startswith("backend.engine_args.")
        if (others := _having(group, key)) and not (is_of_engine and "engine_args" in own):
            other = f"{group.name}={_likeliest(others)}"
            remedy = f"Add {other}." if choice.name == group.default else f"It is a key of {other}."
            raise UsageError(f"{unknown}: {group.name}={choice.name} does not have it. {remedy}")
        if instead and not (is_of_engine and group.name == "backend" and "engine_args" not in own):
            raise UsageError(f"{unknown}. Write {instead}")


def refuse_choice(group: Group, name: str, choices: Sequence[str]) -> NoReturn:
    """`choices` has the user's own configs of that group too."""
    close = difflib.get_close_matches(name, choices, n=1)
    hints = [f"Did you mean {group.name}={close[0]}?"] if close else []
    if name in ("offline", "online", "server"):
        hints.append(f"For vLLM's mode, write backend.serving_mode={name}.")
    raise UsageError(" ".join([f"there is no {group.name}={name}.", *hints, f"The choices are: {', '.join(choices)}."]))
