"""The parts of vLLM that the harness relies on, and the check that an untested version still has them.

Without the check, a hook that vLLM has renamed could go uncalled, and leave a plausible figure.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import pkgutil
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from llm_bench.backends.base import EngineError

_ENGINES = "vllm:LLMEngine", "vllm:AsyncLLMEngine"
_STATS, _WORKER = "vllm.v1.metrics.stats", "vllm.v1.worker.worker_base"
_SCHEDULED = "vllm.v1.core.sched.output"


def _on_both_engines(names: str) -> dict[str, str]:
    return dict.fromkeys(_ENGINES, names)


# For each use, the names that each module, class or function must have. A bar parts the places where versions put one.
HOOKS: dict[str, dict[str, str]] = {
    "always": {
        "vllm.envs": "VLLM_NO_USAGE_STATS VLLM_HOST_IP VLLM_ENABLE_V1_MULTIPROCESSING VLLM_WORKER_MULTIPROC_METHOD "
        "VLLM_CACHE_ROOT",
        "vllm:EngineArgs": "add_cli_args worker_extension_cls load_format generation_config served_model_name seed "
        "kv_cache_memory_bytes",
        "vllm.utils.argparse_utils": "FlexibleArgumentParser",
        "vllm.config:ModelConfig": "max_model_len dtype quantization is_moe architecture",
        "vllm.config:SchedulerConfig": "max_num_seqs max_num_batched_tokens async_scheduling",
        "vllm.config:ParallelConfig": "world_size _api_process_count",
        "vllm.config:CompilationConfig": "mode compilation_time encoder_compilation_time static_forward_context",
        "vllm.v1.kv_cache_interface:KVCacheConfig": "num_blocks kv_cache_tensors kv_cache_groups",
        "vllm.v1.kv_cache_interface": "MambaSpec",
        "vllm.v1.core.kv_cache_utils": "get_max_concurrency_for_kv_cache_config",
        f"{_WORKER}:WorkerBase": "init_device load_model compile_or_warm_up_model get_model",
        "vllm.v1.executor.abstract:Executor": "determine_available_memory initialize_from_config",
        "vllm.renderers": "ChatParams renderer_from_config",
        "vllm.renderers:BaseRenderer": "render_messages render_chat render_chat_async tokenizer mm_processor_cache",
        "vllm.renderers.chat_utils": "load_chat_template",
        "vllm.utils.mistral": "is_mistral_tokenizer",
        "vllm.entrypoints.openai.chat_completion.protocol": "ChatCompletionToolsParam",
        "vllm:SamplingParams": "max_tokens ignore_eos output_kind",
        "vllm:RequestOutput": "num_cached_tokens finished outputs",
        **_on_both_engines("from_engine_args collective_rpc reset_prefix_cache renderer"),
    },
    "newer": {f"{_WORKER}:WorkerBase": "extend_kv_cache"},  # the oldest tested versions do without these
    "in_process": {
        "vllm.usage.usage_lib:UsageContext": "OPENAI_API_SERVER",
        "vllm.sampling_params:RequestOutputKind": "DELTA",
        "vllm.inputs:TokensInput": "prompt_token_ids cache_salt",
        "vllm.lora.request": "LoRARequest",
        "vllm.v1.metrics.loggers:StatLoggerBase.record": "scheduler_stats iteration_stats engine_idx",
        f"{_STATS}:SchedulerStats": "kv_cache_usage num_running_reqs num_waiting_reqs spec_decoding_stats",
        f"{_STATS}:SchedulerStats|{_STATS}:IterationStats": "num_preempted_reqs",
    },
    "offline": {
        "vllm:LLMEngine": "add_request step abort_request engine_core",
        "vllm:LLMEngine.from_engine_args": "usage_context stat_loggers enable_multiprocessing",
        "vllm.v1.engine.core_client:SyncMPClient": "outputs_queue utility_results resources",
        "vllm.v1.engine.core_client:EngineCoreClient.shutdown": "timeout",
        "vllm.v1.engine.exceptions": "EngineDeadError",
    },
    "online": {
        "vllm:AsyncLLMEngine": "generate encode errored",
        "vllm:AsyncLLMEngine.shutdown": "timeout",
        "vllm:AsyncLLMEngine.from_engine_args": "usage_context stat_loggers",
    },
    "server": {
        "vllm.envs": "VLLM_SERVER_DEV_MODE",
        "vllm.entrypoints.cli.serve:ServeSubcommand": "cmd",
        "vllm.entrypoints.common.cli_args|vllm.entrypoints.launchers.cli_args": "make_arg_parser "
        "validate_parsed_serve_args",
        "vllm.v1.metrics.loggers": "vllm:kv_cache_usage_perc vllm:num_requests_running vllm:num_requests_waiting "
        "vllm:num_preemptions",
    },
    "simulated": {
        "vllm.platforms.interface:Platform": "check_and_update_config get_device_total_memory",
        "vllm.v1.outputs:AsyncModelRunnerOutput": "get_output",
        "vllm.v1.outputs:ModelRunnerOutput": "req_ids sampled_token_ids",
        f"{_WORKER}:WorkerBase": "execute_model sample_tokens",
        f"{_SCHEDULED}:SchedulerOutput": "num_scheduled_tokens scheduled_new_reqs scheduled_cached_reqs "
        "finished_req_ids",
        f"{_SCHEDULED}:NewRequestData": "prompt_token_ids prefill_token_ids num_computed_tokens",
        f"{_SCHEDULED}:CachedRequestData": "req_ids num_computed_tokens num_output_tokens",
    },
    "virtual": {
        "vllm:LLMEngine": "input_processor get_supported_tasks",
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs": "supported_tasks arrival_time",
        "vllm.v1.engine.core:EngineCore": "step_fn batch_queue add_request abort_requests",
        "vllm.v1.core.sched.scheduler:Scheduler": "has_requests has_unfinished_requests",
        "vllm.v1.engine:EngineCoreRequest": "request_id external_req_id sampling_params",
        "vllm.v1.engine:EngineCoreOutput": "request_id new_token_ids finish_reason prefill_stats",
        f"{_STATS}:PrefillStats": "num_cached_tokens",
    },
    "steps": {  # without one of these, a launch records no steps, and loses nothing else
        "vllm.v1.engine.core:EngineCore": "scheduler preprocess_add_request model_executor vllm_config",
        "vllm.v1.engine.core:EngineCoreProc": "engine_index",
        "vllm.v1.core.sched.scheduler:Scheduler": "schedule update_from_output requests finished_req_ids "
        "get_request_counts get_kv_cache_usage",
        "vllm.v1.executor.abstract:Executor": "execute_model sample_tokens",
        "vllm.v1.request:Request": "num_tokens num_prompt_tokens num_computed_tokens",
        f"{_SCHEDULED}:SchedulerOutput": "num_scheduled_tokens total_num_scheduled_tokens scheduled_new_reqs "
        "scheduled_cached_reqs finished_req_ids preempted_req_ids",
        f"{_SCHEDULED}:NewRequestData": "req_id num_computed_tokens",
        f"{_SCHEDULED}:CachedRequestData": "req_ids num_computed_tokens",
    },
    "speculative": {
        "vllm.v1.spec_decode.metrics": "vllm:spec_decode_num_drafts vllm:spec_decode_num_draft_tokens "
        "vllm:spec_decode_num_accepted_tokens",
        "vllm.v1.spec_decode.metrics:SpecDecodingStats": "num_drafts num_draft_tokens num_accepted_tokens",
    },
    "data_parallel": {"vllm.v1.engine.core_client:DPLBAsyncMPClient": "call_utility_all_async"},
    "images": _on_both_engines("reset_mm_cache reset_encoder_cache"),
    "adapters": _on_both_engines("add_lora remove_lora list_loras") | {"vllm.envs": "VLLM_ALLOW_RUNTIME_LORA_UPDATING"},
    "sleep": _on_both_engines("sleep wake_up"),
    "profile": _on_both_engines("start_profile stop_profile"),
    "reloads_weights": {"vllm.v1.worker.gpu_worker:Worker": "reload_weights"},
}


def _has(owner: Any, name: str) -> bool:
    """A name may be an attribute, a field, a parameter, something that a method sets, or a series' name in a module."""
    if inspect.ismodule(owner) and ":" in name:
        return f'"{name}"' in inspect.getsource(owner)
    if inspect.isroutine(owner):
        return name in inspect.signature(owner).parameters
    if hasattr(owner, name):
        return True
    classes = [each for each in getattr(owner, "__mro__", ()) if each.__module__.startswith("vllm")]
    return any(
        name in inspect.get_annotations(each) or re.search(rf"self\.{name}\b(:.*)? = ", inspect.getsource(each))
        for each in classes
    )


def missing(hooks: Mapping[str, str]) -> Iterator[str]:
    """Their full names. This imports vLLM."""
    for places, names in hooks.items():
        owners = []
        for place in places.split("|"):
            with contextlib.suppress(ImportError, AttributeError):
                owners.append(pkgutil.resolve_name(place))
        shown = places.partition("|")[0].replace(":", ".")
        if not owners:
            yield shown
        else:
            yield from (f"{shown}.{name}" for name in names.split() if not any(_has(each, name) for each in owners))


def survey(variables: Mapping[str, str]) -> dict[str, list[str]]:
    """What is missing for each use. Another process finds out, since importing vLLM is part of the timed start."""
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, env=os.environ | dict(variables), capture_output=True, text=True, check=False)
    if done.returncode:
        last_line = done.stderr.strip().rpartition("\n")[2]
        raise EngineError(f"this vLLM cannot be imported: {last_line or f'exit status {done.returncode}'}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def require(found: Mapping[str, list[str]], uses: Iterable[str], version: str) -> None:
    if names := list(dict.fromkeys(name for use in uses for name in found[use])):
        raise EngineError(
            f"vLLM {version} lacks {', '.join(names)}, which this launch relies on. "
            "Upgrade llm-bench, or use a vLLM that docs/install.md lists as tested."
        )


if __name__ == "__main__":
    import vllm.config  # noqa: F401 - a vLLM that cannot be imported must not pass for one that lacks every hook

    print(json.dumps({use: list(missing(hooks)) for use, hooks in HOOKS.items()}))
