"""What a server's usage says of a prompt, and whether that can be believed."""

from __future__ import annotations

from typing import Any

import msgspec

from llm_bench.records import Reply, Request

_SPECIAL_TOKENS = 8  # that a server may put around a prompt
_TEMPLATE_TOKENS = 64
_OTHER_TOKENIZER = 1.25  # how many times more tokens it may make of one text


class Details(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    reasoning_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    # Other names for the cached tokens.
    input_tokens_details: Details | None = None
    prompt_cache_hit_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    num_cached_tokens: int | None = None
    cached_tokens: int | None = None

    def tell(self, reply: Reply) -> None:
        """Give a reply the counts of its prompt. A gateway may pass one name on, and put 0 under another."""
        if (self.prompt_tokens or 0) > 0:
            reply.prompt_tokens = self.prompt_tokens
        nested = (each.cached_tokens for each in (self.prompt_tokens_details, self.input_tokens_details) if each)
        flat = self.prompt_cache_hit_tokens, self.cache_read_input_tokens, self.num_cached_tokens, self.cached_tokens
        known = [count for count in (reply.cached_tokens, *nested, *flat) if count is not None and count >= 0]
        reply.cached_tokens = max(known, default=None)


def overcounts_prompt(said: int, request: Request, body: bytes, sends_ids: bool) -> bool:
    """Whether `said` cannot be the tokens of the prompt in `body`.

    A template, tools or images may add any number to a text, so there only a count of characters is found out.
    """
    sent = request.input_len
    if sent is not None and (sends_ids or request.embeds):
        return said > _OTHER_TOKENIZER * sent + _SPECIAL_TOKENS
    added = _SPECIAL_TOKENS if request.embeds else _TEMPLATE_TOKENS
    if request.image_bytes or said <= 2 * (sent or 0) + added:
        return False
    fields = msgspec.json.decode(body)
    text = _text_of(fields.get("messages") or fields.get("prompt") or fields.get("input"))
    if not 0.98 * len(text) <= said <= len(text.encode()) + added:
        return False
    words = len(text.split())
    # A script without spaces may really take a token for each character.
    return said > 2 * words + added and (sent is not None or text.isascii() or words > len(text) / 12)


def _text_of(prompt: Any) -> str:
    if isinstance(prompt, list):
        return "".join(_text_of(part.get("content") or part.get("text")) for part in prompt if isinstance(part, dict))
    return prompt if isinstance(prompt, str) else ""
