"""Whether a backend and its model can serve a workload. What they cannot is refused or said before the run."""

from __future__ import annotations

from collections.abc import Iterator

from llm_bench.backends.base import Backend, Traffic
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from llm_bench.records import Finding
from llm_bench.records.findings import FIELDS_NOT_SENT, MADE_UP_DRAFTS
from llm_bench.records.params import EMBEDDING_FIELDS, TEMPLATE_FIELDS
from llm_bench.workloads.base import Workload
from llm_bench.workloads.params import token_ids_in


def traffic_of(workload: Workload, backend: Backend, model: Model) -> Traffic:
    extras = workload.extras
    params = (*extras.params, *workload.fields_in_rows)
    if extras.embeds:
        if "embeddings" not in backend.features:
            raise UsageError(f"workload.task=embed is unsupported: {backend.why_not('embeddings')}")
        return Traffic(embeds=True, params=params)
    if model.only_embeds:
        raise UsageError("this is an embedding model, which generates no text. Set workload.task=embed.")
    _check_token_ids(workload, model)
    why_no_images = "" if "images" in backend.features else backend.why_not("images")
    why_no_images = "the model takes only text" if model.takes_only_text else why_no_images
    if why_no_images and extras.images:
        raise UsageError(f"workload.images is unsupported: {why_no_images}")
    if why_no_images:
        workload.leave_out_images(why_no_images)
    has_images = bool(extras.images) or workload.has_images
    needs_template = bool(TEMPLATE_FIELDS & extras.params.keys()) and not workload.has_only_messages
    return Traffic(has_images=has_images, is_chat=has_images or needs_template, params=params)


def _check_token_ids(workload: Workload, model: Model) -> None:
    size = model.config.get("vocab_size")
    if not size:
        return
    for params in workload.all_params():
        for name, highest in token_ids_in(params):
            if highest >= size:
                in_config = params is workload.extras.params
                place = f"workload.params.{name}" if in_config else f"the file's {name}"
                raise UsageError(f"{place} holds the token id {highest}, beyond the model's vocabulary of {size}")


def findings(workload: Workload, backend: Backend, traffic: Traffic) -> Iterator[Finding]:
    """It raises for a field of the config. A file may serve many backends, so its fields are left out instead."""
    extras = workload.extras
    if missing := workload.sampling_needed - backend.sampling_supported:
        raise UsageError(f"workload.{min(missing)} is unsupported by this backend, device or endpoint")
    for name in extras.params:
        if why_not := _why_not(name, backend, traffic):
            raise UsageError(f"workload.params.{name} is unsupported: {why_not}")
    if traffic.is_chat and backend.prompt_form != "messages":
        name = min(TEMPLATE_FIELDS & extras.params.keys())
        raise UsageError(
            f"workload.params.{name} needs a chat template, which plain prompts do not pass through. "
            "Set backend.endpoint=chat, or use a file of messages."
        )
    for name, line in list(workload.fields_in_rows.items()):
        if why_not := _why_not(name, backend, traffic):
            workload.leave_out_field(name)
            yield FIELDS_NOT_SENT(f"the file's {name} (line {line}) is not sent: {why_not}")
    yield from workload.doubts()
    if backend.speculative and not (workload.has_text or backend.simulated):
        detail = "the prompts are made up, so acceptance_rate and the speed-up say little of real text. Use a file."
        yield MADE_UP_DRAFTS(detail)


def _why_not(name: str, backend: Backend, traffic: Traffic) -> str:
    if (name in EMBEDDING_FIELDS) != traffic.embeds:
        return f"it does not apply to workload.task={'embed' if traffic.embeds else 'generate'}"
    return "" if name in backend.params_supported else backend.why_not(name)
