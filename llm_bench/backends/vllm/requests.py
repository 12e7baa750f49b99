"""A request in the terms of an engine in this process, and its outputs gathered into a Reply."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from llm_bench.backends.base import JobError
from llm_bench.backends.vllm.renderer import Renderer
from llm_bench.records import Cause, Reply, Request, Sampling, now
from llm_bench.records.params import CONSTRAINT_FIELDS, capped, constraint_of, for_bare_engine


class Inputs:
    def __init__(self, llm: Any, renderer: Renderer) -> None:
        import vllm.sampling_params

        self._llm, self._vllm, self._renderer = llm, vllm, renderer
        # Building these costs more than the rest of sending a request. vLLM copies them, so requests can share them.
        self._plain_params = functools.lru_cache(maxsize=4096)(self._sampling_params)
        self._unsent_images: dict[str, Any] = {}

    def params(self, request: Request) -> Any:
        if request.embeds:
            return self._vllm.PoolingParams(task="embed", **(request.params or {}))
        if not request.params:
            return self._plain_params(request.sampling, request.output_len)
        fields = for_bare_engine(capped(request.params, request.output_len))
        more = {name: value for name, value in fields.items() if name not in CONSTRAINT_FIELDS}
        if constraint := constraint_of(fields):
            more["structured_outputs"] = self._vllm.sampling_params.StructuredOutputsParams(**constraint)
        if biases := fields.get("logit_bias"):  # vLLM's server clamps them likewise
            more["logit_bias"] = {int(token): min(100.0, max(-100.0, bias)) for token, bias in biases.items()}
        return self._sampling_params(request.sampling, request.output_len, **more)

    def _sampling_params(self, sampling: Sampling, output_len: int, **more: Any) -> Any:
        return self._vllm.SamplingParams(
            max_tokens=output_len,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            n=sampling.n,
            logprobs=sampling.logprobs,
            prompt_logprobs=sampling.prompt_logprobs,
            ignore_eos=sampling.ignore_eos,
            output_kind=self._vllm.sampling_params.RequestOutputKind.DELTA,
            **more,
        )

    def prompt(self, request: Request, reply: Reply) -> Any:
        """It gives the reply its `prompt_tokens`. Messages go through vLLM's own renderer, as they do in its server."""
        if not is_chat(request):
            reply.prompt_tokens = len(request.prompt)
            return {"type": "token", "prompt_token_ids": request.prompt, "cache_salt": request.cache_salt}
        _, (prompt,) = self._llm.renderer.render_chat([request.prompt], self._chat_params(request))
        return self._counted(prompt, request, reply)

    async def chat_prompt(self, request: Request, reply: Reply) -> Any:
        _, (prompt,) = await self._llm.renderer.render_chat_async([request.prompt], self._chat_params(request))
        return self._counted(prompt, request, reply)

    def _chat_params(self, request: Request) -> Any:
        return self._renderer.chat_params(request.params or {})

    def _counted(self, prompt: Any, request: Request, reply: Reply) -> Any:
        """Only now are the images' tokens known. The engine would cut the output short without a word."""
        tokens, limit = len(prompt["prompt_token_ids"]), self._llm.model_config.max_model_len
        if tokens + request.output_len > limit:
            self._keep_images(prompt)
            lengths = f"{tokens} prompt and {request.output_len} output tokens"
            raise JobError(f"{lengths} are beyond the model's limit of {limit}", Cause.REJECTED)
        reply.prompt_tokens = tokens
        if self._unsent_images:
            self._pass_on_images(prompt)
        return prompt | {"cache_salt": request.cache_salt}

    def _keep_images(self, refused: Any) -> None:
        """vLLM's renderer puts an image's data only into the first prompt that shows it.

        If we refuse that prompt, the next one must carry the data. Dropping the image from the renderer's cache would
        not do, since that next prompt may have been rendered already.
        """
        if (cache := self._llm.renderer.mm_processor_cache) is not None:
            own = {key: items[place] for key, items, place in _images_of(refused) if items[place] is not None}
            kept = self._unsent_images | own
            self._unsent_images = {key: item for key, item in kept.items() if cache.is_cached_item(key)}

    def _pass_on_images(self, prompt: Any) -> None:
        for key, items, place in _images_of(prompt):
            unsent = self._unsent_images.pop(key, None)
            if items[place] is None:
                items[place] = unsent


def _images_of(prompt: Any) -> Iterator[tuple[str, list[Any], int]]:
    """Each one's hash, and the list and the place that hold its data or None."""
    for place, key in enumerate(prompt.get("mm_hashes", {}).get("image", ())):
        yield key, prompt["mm_kwargs"]["image"], place


def is_chat(request: Request) -> bool:
    return bool(request.prompt) and isinstance(request.prompt[0], dict)


class Deltas:
    __slots__ = ("_texts", "reply")

    def __init__(self, id: int, request: Request) -> None:
        self.reply = Reply(id, sent=now(), token_ids=[] if request.keep_output else None)
        self._texts: list[list[str]] = [[] for _ in range(request.sampling.n)]

    def add(self, output: Any, time: float) -> None:
        """A delta may hold several steps' tokens."""
        reply, texts = self.reply, self._texts
        # Later samples find the first one's prompt in the cache. vLLM's server reports the first output's count too.
        if reply.cached_tokens is None:
            reply.cached_tokens = output.num_cached_tokens
        for sample in output.outputs:
            texts[sample.index].append(sample.text)
            if tokens := sample.token_ids:
                reply.times.append(time)
                reply.counts.append(len(tokens))
                if len(texts) > 1:
                    reply.choices.append(sample.index)
                if reply.token_ids is not None and sample.index == 0:
                    reply.token_ids += tokens

    def conclude(self, output: Any) -> None:
        """Take what only the last delta has. Raises JobError if the engine gave the request up."""
        reply = self.reply
        reply.text, *reply.other_texts = map("".join, self._texts)
        reply.finish_reason = output.outputs[-1].finish_reason if output.outputs else None
        if reply.finish_reason in ("abort", "error"):
            raise JobError(f"the engine ended the request with finish reason {reply.finish_reason}")


class PlainDeltas(Deltas):
    """Of one sample, whose ids are not kept. Its time for a token counts against an engine that shares its thread."""

    __slots__ = ("_add_count", "_add_text", "_add_time")

    def __init__(self, id: int, request: Request) -> None:
        self.reply = reply = Reply(id, sent=now())
        self._texts = [[]]
        self._add_text, self._add_time, self._add_count = self._texts[0].append, reply.times.append, reply.counts.append

    def add(self, output: Any, time: float) -> None:
        for sample in output.outputs:
            self._add_text(sample.text)
            if sample.token_ids:
                self._add_time(time)
                self._add_count(len(sample.token_ids))

    def conclude(self, output: Any) -> None:
        self.reply.cached_tokens = output.num_cached_tokens
        super().conclude(output)


class EmbeddingDeltas(Deltas):
    """An embedding comes whole."""

    __slots__ = ()

    def add(self, output: Any, time: float) -> None:
        self.reply.cached_tokens = output.num_cached_tokens
        if output.finished:
            self.reply.embedded_at(time)

    def conclude(self, output: Any) -> None:
        if not output.outputs.data.numel():
            raise JobError("the engine ended the request with no embedding")


def deltas_for(id: int, request: Request) -> Deltas:
    if request.embeds:
        return EmbeddingDeltas(id, request)
    return Deltas(id, request) if request.keep_output or request.sampling.n > 1 else PlainDeltas(id, request)
