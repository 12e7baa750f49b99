"""Seeded prompts of exact length, in the form that a backend takes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from llm_bench.backends.base import PromptForm
from llm_bench.host.model import Model
from llm_bench.records import Message, Reply

_PLAIN_WORDS = (
    "the of and to in is that it for on was with as at by be this from or have an they which one you had not but "
    "what all were when we there can your said each she do how their if will up other about out many then them"
)


def salt(*key: object) -> int:
    """A seed that depends on nothing but `key`."""
    return int.from_bytes(hashlib.sha256(json.dumps(key, sort_keys=True).encode()).digest()[:7])


def _mix(values: Any) -> Any:
    """SplitMix64's finaliser. Any token of any prompt can be computed on its own, so none has to be kept."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


class Prompter:
    def __init__(self, model: Model, form: PromptForm) -> None:
        self.model, self.form = model, form
        self.has_tokenizer = model.tokenizer_folder is not None

    @cached_property
    def _ids(self) -> Any:
        """Ordinary tokens. A special one could end a turn, or stand for an image."""
        size = self.model.config.get("vocab_size")
        if not self.has_tokenizer:
            return np.arange(3, size or 1000)
        tokenizer = self.model.tokenizer
        ids = np.arange(min(tokenizer.get_vocab_size(), size or 1 << 31))
        return np.setdiff1d(ids, list(tokenizer.get_added_tokens_decoder()))

    @cached_property
    def _words(self) -> Any:
        """Words that each stay one token when they are joined by spaces; empty if the tokenizer has too few."""
        if not self.has_tokenizer:
            return np.array([], dtype=object)
        tokenizer = self.model.tokenizer
        texts = tokenizer.decode_batch([[id] for id in self._ids[:6000].tolist()])
        words = sorted({word for text in texts if (word := text.strip()).isascii() and word.isalpha()})
        pairs = tokenizer.encode_batch([f"{word} {word}" for word in words], add_special_tokens=False)
        words = [word for word, pair in zip(words, pairs, strict=True) if len(pair.ids) == 2]
        return np.array(words if len(words) >= 16 else [], dtype=object)

    @cached_property
    def exact(self) -> bool:
        """Whether a drawn prompt has exactly the length asked for."""
        return self.form == "ids" or len(self._words) > 0

    @cached_property
    def _pool(self) -> Any:
        if self.form == "ids":
            return self._ids
        return self._words if self.exact else np.array(_PLAIN_WORDS.split(), dtype=object)

    def draw(self, seed: int, streams: Sequence[int], length: int, block: int | None = None) -> list[Any]:
        """`length` token ids or words: `block` from each stream. The same seed and stream give the same ones."""
        starts = _mix(np.array(streams, dtype=np.int64).view(np.uint64) + np.uint64(seed))
        places = (starts[:, None] + np.arange(block or length, dtype=np.uint64)).ravel()[:length]
        return list(self._pool[_mix(places) % np.uint64(len(self._pool))].tolist())

    def from_units(self, units: list[Any]) -> Any:
        return units if self.form == "ids" else self.from_text(" ".join(units), count=False)[0]

    def from_text(self, text: str, count: bool = True) -> tuple[Any, int | None]:
        """A prompt, and its length if that can be known."""
        ids = self.model.encode(text, special=self.form == "ids") if count and self.can_count else None
        prompt = {"ids": ids, "text": text, "messages": [{"role": "user", "content": text}]}[self.form]
        return prompt, None if ids is None else len(ids)

    def from_messages(self, messages: list[Message]) -> tuple[Any, int | None]:
        if self.form == "messages" and not self.has_tokenizer:
            return messages, None
        text = self.model.render(messages)
        ids = self.model.encode(text, special=False)  # the template has written its own
        return {"ids": ids, "text": text, "messages": messages}[self.form], len(ids)

    @property
    def can_count(self) -> bool:
        return self.has_tokenizer or self.form == "ids"

    def text_of(self, reply: Reply) -> str:
        return reply.text if reply.text is not None else str(self.model.tokenizer.decode(reply.token_ids or []))

    def continued(self, prompt: Any, reply: Reply, units: list[Any]) -> Any:
        """The next turn's prompt: the history, the real reply, and new units."""
        if self.form == "ids":
            said = (
                reply.token_ids if reply.token_ids is not None else self.model.encode(reply.text or "", special=False)
            )
            return [*prompt, *said, *units]
        if self.form == "text":
            return f"{prompt}{self.text_of(reply)} {' '.join(units)}"
        return [*prompt, {"role": "assistant", "content": self.text_of(reply)}, *self.from_units(units)]
