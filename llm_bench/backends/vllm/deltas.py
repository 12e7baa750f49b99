"""Gathers what an engine in this process gives for one request into its Reply."""

from __future__ import annotations

from typing import Any

from llm_bench.backends.base import JobError
from llm_bench.records import Reply, Request, now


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
    return EmbeddingDeltas(id, request) if request.embeds else Deltas(id, request)
