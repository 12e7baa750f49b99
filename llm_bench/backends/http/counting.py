"""Settles how many tokens a finished stream held, and in which chunks, and whether a server's usage can be believed.

A server tells that in up to four ways: token ids, the chunks themselves, its usage figures, and an end at the limit.
"""

from __future__ import annotations

import itertools
import re
from array import array
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

import msgspec

from llm_bench.records import Reply, Request


class Place(Enum):
    """Of a chunk with no text."""

    LEADING = auto()  # before any text
    LATER = auto()
    FINISH = auto()  # it has the finish reason


class Blank(NamedTuple):
    """A chunk with no text. It may be a special token or half a character, or only a sign of life."""

    time: float
    choice: int
    place: Place
    running_total: int


class _Chunk(NamedTuple):
    time: float
    choice: int
    tokens: int
    running_total: int


@dataclass(slots=True)
class Evidence:
    """What a stream held besides the chunks with ids or text, which are in its reply."""

    blanks: list[Blank] = field(default_factory=list)
    running_totals: list[int] = field(default_factory=list)  # of each chunk with text, if it had usage
    chunks_without_ids: int = 0
    reasoning_chunks: list[int] = field(default_factory=list)  # their places among the reply's chunks
    usage: int | None = None
    reasoning_usage: int = 0
    has_stopped: bool = False  # a sample ended for another reason than its length
    first_text: str = ""  # of the first chunk


_SUMMARY_DENSITY = 2
_SPECIAL_TOKENS = 8  # that a server may put around a prompt
_TEMPLATE_TOKENS = 64
_OTHER_TOKENIZER = 1.25  # how many times more tokens it may make of one text
_TOKEN = re.compile(r"\d|[^\w\s]?[^\W\d]+|[^\w\s]+")  # roughly, for any tokenizer
# The blanks that may be tokens, the likeliest choice first.
_CHOICES = (
    (),
    (Place.LATER,),
    (Place.LATER, Place.FINISH),
    (Place.LEADING, Place.LATER),
    (Place.LEADING, Place.LATER, Place.FINISH),
)


def settle(reply: Reply, seen: Evidence, samples: int, limit: int) -> None:
    """`limit` is the most tokens that were asked for, over all samples."""
    has_ids = len(reply.times) > seen.chunks_without_ids
    ended_at_limit = reply.finish_reason == "length" and not seen.has_stopped
    total = seen.usage or None
    if total and total != limit and not seen.reasoning_usage and _is_no_count(total, reply, limit, ended_at_limit):
        total = None
    if total and seen.reasoning_usage and _hides_reasoning(reply, seen, total, has_ids):
        _drop_chunks(reply, seen.reasoning_chunks)
        reply.unseen_tokens = min(seen.reasoning_usage, total - sum(reply.counts))
        reply.reasoned = True
    if not has_ids and (seen.blanks or seen.running_totals):
        expected = total or (limit if reply.finish_reason == "length" else None)
        _place_tokens(reply, seen, samples, expected and expected - reply.unseen_tokens)
    streamed = sum(reply.counts)
    if not has_ids and reply.finish_reason != "length" and total == streamed + reply.unseen_tokens + samples:
        reply.unseen_tokens += samples  # the end-of-sequence token is counted, and has no chunk
    if seen.usage is not None and total is None and streamed:
        said = "does not count the reply's tokens" if seen.usage else "says 0 tokens"
        reply.clash = f"usage {said}, so it was not used"
    elif total and samples > 1 and total < streamed:
        reply.clash = "usage covers only some of the samples, so the stream was counted instead"
        total = None
    elif total and has_ids and not seen.chunks_without_ids and total != streamed + reply.unseen_tokens:
        reply.clash = "usage and the token ids differ, and usage was used"
    elif total and total < streamed:
        reply.clash = "usage says fewer tokens than there were chunks, and usage was used"
    reply.usage_tokens = total
    if not has_ids or seen.chunks_without_ids or reply.output_tokens != streamed:
        reply.counted_by = "chunks" if total is None else "usage"
    if reply.counted_by == "chunks" and ended_at_limit and _fills(limit, reply):
        reply.usage_tokens, reply.counted_by = limit, "limit"
    missing = reply.output_tokens - streamed
    if missing > 1 and streamed and samples == 1 and not (has_ids or reply.unseen_tokens):
        # TPOT leaves the first chunk's tokens out, so their number matters even where no other chunk's is known.
        reply.counts[0] += min(missing - 1, max(0, _rough_count(seen.first_text) - reply.counts[0]))


def _written(reply: Reply) -> str:
    return "".join((reply.reasoning, reply.text or "", *reply.other_texts, reply.tool_calls))


def _rough_count(text: str) -> int:
    return len(_TOKEN.findall(text))


def _fills(limit: int, reply: Reply) -> bool:
    """Whether the stream bears out an end at the limit. A server also says "length" at a lower limit of its own."""
    streamed = sum(reply.counts)
    if streamed >= 0.9 * limit:  # a few tokens share a chunk, as the halves of a character do
        return streamed <= limit
    rough = _rough_count(_written(reply))
    return rough > 1.25 * streamed and 0.75 * limit <= rough <= 1.25 * limit


def _is_no_count(usage: int, reply: Reply, limit: int, ended_at_limit: bool) -> bool:
    """Whether usage plainly counts something else than tokens, such as characters or chunks."""
    if ended_at_limit and not limit / 2 < usage < 1.5 * limit and _fills(limit, reply):
        return True
    text = _written(reply)
    if usage <= len(reply.times) + 1 and len(text.split()) > 1.5 * usage + 2:  # hardly any token holds two words
        return True
    is_characters = usage in (len(text), len(text.strip()), len(text.encode(errors="replace")))
    return is_characters and usage > 2 * max(sum(reply.counts), _rough_count(text)) + 2


def _hides_reasoning(reply: Reply, seen: Evidence, total: int, has_ids: bool) -> bool:
    """Whether it sent none of its reasoning, or only a summary: far more tokens to a chunk than its answer has."""
    shown = len(seen.reasoning_chunks)
    if sum(reply.counts) >= total or not shown:
        return sum(reply.counts) < total
    answer_chunks = len(reply.times) - shown
    if has_ids or any(seen.running_totals[:1]) or not answer_chunks:
        return False
    answer_density = max(1.0, (total - seen.reasoning_usage) / answer_chunks)
    return seen.reasoning_usage / shown > _SUMMARY_DENSITY * answer_density


def _drop_chunks(reply: Reply, places: list[int]) -> None:
    for place in reversed(places):
        del reply.times[place], reply.counts[place], reply.choices[place : place + 1]


def _place_tokens(reply: Reply, seen: Evidence, samples: int, expected: int | None) -> None:
    choices = reply.choices or itertools.repeat(0)
    totals = seen.running_totals if len(seen.running_totals) == len(reply.times) else itertools.repeat(0)
    chunks = [_Chunk(time, choice, 1, total) for time, choice, total in zip(reply.times, choices, totals, strict=False)]
    placed = _by_running_totals(chunks, seen.blanks, reply.unseen_tokens)
    if placed is None or sum(chunk.tokens for chunk in placed) != expected:
        blanks = _blank_tokens(seen.blanks, len(chunks), expected)
        if not blanks:
            return
        placed = _in_order(chunks, blanks)
    reply.times = array("d", [chunk.time for chunk in placed])
    reply.counts = array("I", [chunk.tokens for chunk in placed])
    if samples > 1:
        reply.choices = array("I", [chunk.choice for chunk in placed])


def _in_order(chunks: list[_Chunk], blanks: list[Blank]) -> list[_Chunk]:
    more = [_Chunk(blank.time, blank.choice, 1, blank.running_total) for blank in blanks]
    return sorted(chunks + more, key=lambda chunk: (chunk.time, chunk.running_total))


def _by_running_totals(chunks: list[_Chunk], blanks: list[Blank], unseen: int) -> list[_Chunk] | None:
    """If every chunk had the usage so far, each held the increase."""
    if not chunks or not all(chunk.running_total for chunk in chunks):
        return None
    placed, so_far = [], {0: unseen}
    for chunk in _in_order(chunks, blanks):
        if (tokens := chunk.running_total - so_far.get(chunk.choice, 0)) > 0:
            placed.append(chunk._replace(tokens=tokens))
            so_far[chunk.choice] = chunk.running_total
    return placed


def _blank_tokens(blanks: list[Blank], with_text: int, expected: int | None) -> list[Blank]:
    """The blanks that make the count come out right. Failing that, those after the first text, as far as they fit."""
    for places in _CHOICES:
        chosen = [blank for blank in blanks if blank.place in places]
        if with_text + len(chosen) == expected:
            return chosen
    likely = [blank for blank in blanks if blank.place == (Place.LATER if with_text else Place.LEADING)]
    if expected is None:
        return likely
    missing = max(0, expected - with_text)
    return likely[len(likely) - missing :] if missing < len(likely) else likely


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
