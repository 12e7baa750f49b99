"""Fits any workload to a backend and its model. What they cannot serve is refused or said before the run."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from llm_bench.backends.base import Backend, Traffic
from llm_bench.errors import UsageError
from llm_bench.host.model import Model
from llm_bench.records import Finding, unused_key
from llm_bench.records.findings import MADE_UP_DRAFTS
from llm_bench.records.params import EMBEDDING_FIELDS, TEMPLATE_FIELDS
from llm_bench.workloads.base import Target, Workload
from llm_bench.workloads.extras import Extras
from llm_bench.workloads.params import check_token_ids


def traffic_of(workload: Workload, backend: Backend, model: Model) -> Traffic:
    extras, outline = workload.extras, workload.outline
    params = (*extras.params, *outline.fields)
    if extras.embeds:
        if "embeddings" not in backend.features:
            raise UsageError(f"workload.task=embed is unsupported: {backend.why_not('embeddings')}")
        return Traffic(embeds=True, params=params)
    if model.only_embeds:
        raise UsageError("this is an embedding model, which generates no text. Set workload.task=embed.")
    why_no_images = _why_no_images(backend, model)
    if why_no_images and extras.images:
        raise UsageError(f"workload.images is unsupported: {why_no_images}")
    has_images = bool(extras.images or outline.has_images) and not why_no_images
    needs_template = bool(TEMPLATE_FIELDS & extras.params.keys()) and not outline.has_only_chats
    is_chat = has_images or needs_template
    return Traffic(False, has_images, is_chat, params, workload.temperature, workload.top_p)


def fitted(
    workload: Workload, backend: Backend, model: Model, no_weights: bool, report: Callable[[Finding], None]
) -> Workload:
    """It checks the keys that all workloads have, and leaves the rest to the workload's own `fit`."""
    extras, vocab_size = workload.extras, model.config.get("vocab_size")
    why_not_field = partial(_why_not_field, backend, extras.embeds)
    check_token_ids(extras.params, vocab_size, "workload.params.")
    for name, unused in ("logprobs", None), ("n", 1), ("prompt_logprobs", None):
        if getattr(workload, name) != unused and name not in backend.sampling_supported:
            raise UsageError(f"workload.{name} is unsupported by this backend, device or endpoint")
    for name in extras.params:
        if why_not := why_not_field(name):
            raise UsageError(f"workload.params.{name} is unsupported: {why_not}")
        if name in TEMPLATE_FIELDS and not workload.outline.has_only_chats and backend.prompt_form != "messages":
            raise UsageError(
                f"workload.params.{name} needs a chat template, which plain prompts do not pass through. "
                "Set backend.endpoint=chat, or use a file of messages."
            )
    for finding in unused_keys(workload):
        report(finding)
    if backend.speculative and not (workload.has_text or backend.simulated):
        detail = "the prompts are made up, so acceptance_rate and the speed-up say little of real text. Use a file."
        report(MADE_UP_DRAFTS(detail))
    is_random, why_no_images = no_weights or backend.simulated, _why_no_images(backend, model)
    return workload.fit(Target(model.max_len, vocab_size, is_random, why_no_images, why_not_field, report))


def unused_keys(workload: Workload) -> Iterator[Finding]:
    """A finding for each key that is set, and that the other keys leave without effect."""
    extras, is_greedy = workload.extras, workload.temperature == 0
    if workload.top_p != 1 and is_greedy:
        yield unused_key("workload.top_p", "workload.temperature is 0")
    for name in ("top_k", "min_p", "seed") if is_greedy else ():
        if name in extras.params:
            yield unused_key(f"workload.params.{name}", "workload.temperature is 0")
        elif name in workload.outline.fields:
            yield unused_key(f"the file's {name}", "workload.temperature is 0")
    if extras.image_size != Extras.image_size and not (extras.images or workload.outline.makes_up_images):
        yield unused_key("workload.image_size", "workload.images is 0")
    if workload.think_s and workload.outline.turns_each == 1:
        yield unused_key("workload.think_s", "no request has a later turn")


def _why_no_images(backend: Backend, model: Model) -> str:
    if model.takes_only_text:
        return "the model takes only text"
    return "" if "images" in backend.features else backend.why_not("images")


def _why_not_field(backend: Backend, embeds: bool, name: str) -> str:
    if (name in EMBEDDING_FIELDS) != embeds:
        return f"it does not apply to workload.task={'embed' if embeds else 'generate'}"
    return "" if name in backend.params_supported else backend.why_not(name)
