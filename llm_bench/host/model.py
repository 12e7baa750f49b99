"""A model's config and tokenizer."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from llm_bench.errors import RunError, UsageError, describe
from llm_bench.host.download import has_tokenizer
from llm_bench.records import Message

Pooling = Literal["first", "last", "mean"]  # of its tokens' states, which gives the embedding of a text

# A name that ends in Model is not enough, since ChatGLMModel generates.
_ENCODER = re.compile(r"(Bert|BERT|Roberta|RoBERTa|Deberta(V2)?|MPNet|Electra|Gte|GteNew|^New|Encoder)Model$|MaskedLM$")
_ABOUT_IMAGES = re.compile(r"vision|visual|image|img|^mm_")


class RefusedConversation(UsageError):
    """The chat template does not take these roles in this order."""


class Model:
    """What the harness knows of the model. `folder` is None for a server's model that has no files here."""

    def __init__(
        self,
        folder: Path | None,
        *,
        tokenizer: Path | None = None,
        max_len: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self.folder = folder
        self.tokenizer_folder = tokenizer
        if not tokenizer and folder and has_tokenizer(folder):
            self.tokenizer_folder = folder
        self.max_len = max_len
        self.trust_remote_code = trust_remote_code
        self.is_as_declared = True  # otherwise its config may not say what the engine will do with it

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.folder is None or not (self.folder / "config.json").exists():
            return {}
        try:
            config = json.loads((self.folder / "config.json").read_text(encoding="utf-8"))
            # A multimodal model keeps its language model's settings under `text_config`.
            return {**config, **config.get("text_config", {})}
        except (ValueError, TypeError) as error:
            raise RunError(f"{self.folder / 'config.json'} is not a model config: {error}") from None

    def _file(self, name: str) -> Any:
        """One of the JSON files that sentence-transformers adds, or None."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.folder / name).read_text(encoding="utf-8")) if self.folder else None
        return None

    @cached_property
    def _modules(self) -> dict[str, str]:
        """The folder of each step of a sentence-transformers model, by its class."""
        modules = self._file("modules.json") or ()
        return {str(each.get("type")).rpartition(".")[2]: each.get("path", "") for each in modules}

    @property
    def pooling(self) -> Pooling:
        """The mean, for a model that does not say."""
        modes = self._file(f"{self._modules.get('Pooling')}/config.json") or {}
        if modes.get("pooling_mode_cls_token") or modes.get("pooling_mode") == "cls":
            return "first"
        return "last" if modes.get("pooling_mode_lasttoken") or modes.get("pooling_mode") == "lasttoken" else "mean"

    @property
    def only_embeds(self) -> bool:
        is_encoder = any(map(_ENCODER.search, self.config.get("architectures") or ()))
        return self.is_as_declared and (is_encoder or "Pooling" in self._modules)

    @property
    def takes_only_text(self) -> bool:
        """False where that is in doubt."""
        names = self.config.get("architectures") or [""]
        is_plain = names[0].endswith(("ForCausalLM", "LMHeadModel")) and not any(map(_ABOUT_IMAGES.search, self.config))
        return self.is_as_declared and is_plain

    @property
    def declared_len(self) -> int | None:
        """The config's limit, unless rope scaling may stretch it: then only the engine knows."""
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if rope.get("factor"):
            return None
        of_sentences = (self._file("sentence_bert_config.json") or {}).get("max_seq_length")
        return of_sentences or self.config.get("max_position_embeddings")

    @cached_property
    def tokenizer(self) -> Any:
        """The bare `tokenizers` object, which loads many times faster than transformers' wrapper."""
        from tokenizers import Tokenizer

        if self.tokenizer_folder is None:
            raise UsageError("this workload needs the model's tokenizer. Set backend.tokenizer to a hub id or folder.")
        file = self.tokenizer_folder / "tokenizer.json"
        tokenizer = Tokenizer.from_file(str(file)) if file.exists() else self._wrapper.backend_tokenizer
        # Some published tokenizers cut or pad every text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def _wrapper(self) -> Any:
        from transformers import AutoTokenizer

        try:
            return AutoTokenizer.from_pretrained(self.tokenizer_folder, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            raise RunError(f"cannot load the tokenizer in {self.tokenizer_folder}: {describe(error)}") from None

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        # Unlike `encode`, this lets other threads run meanwhile, such as the driver's.
        ids = list(self.tokenizer.encode_batch([text], add_special_tokens=special)[0].ids)
        return ids[1:] if special and self.added_bos and text.startswith(self.added_bos) else ids

    @cached_property
    def added_bos(self) -> str:
        """The token that the tokenizer puts before every text, if any. `encode` adds no second one."""
        encoding = self.tokenizer.encode("a")
        if not (encoding.ids and encoding.special_tokens_mask[0]):
            return ""
        return str(self.tokenizer.decode(encoding.ids[:1], skip_special_tokens=False))

    def render(self, messages: list[Message], params: Mapping[str, Any] | None = None) -> str:
        """The messages as the model's chat template writes them. Of `params`, it takes tools and its own keys."""
        from jinja2 import TemplateError

        self.tokenizer  # noqa: B018 - raises the clearer error when there is none
        if not self._wrapper.chat_template:
            raise UsageError("the workload holds messages, but the model has no chat template. Use `prompt` rows.")
        params = params or {}
        messages = [_for_template(message) for message in messages]
        try:
            options = {"add_generation_prompt": True, **params.get("chat_template_kwargs", {})}
            options |= {"tools": params.get("tools"), "tokenize": False, "chat_template": None}
            return str(self._wrapper.apply_chat_template(messages, **options))
        except (TemplateError, TypeError, ValueError) as error:  # A template's own code may fail on a tool's fields.
            raise RefusedConversation(f"the model's chat template refuses a conversation: {error}") from None


def _for_template(message: Message) -> Message:
    """The API writes a call's arguments as JSON text and lets its content be null. Templates expect neither."""
    message = {**message, "content": message.get("content") or ""}
    if isinstance(message.get("tool_calls"), list):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in message["tool_calls"]]
    return message


def _with_parsed_arguments(call: Any) -> Any:
    with contextlib.suppress(KeyError, TypeError, ValueError):
        function = call["function"]
        return {**call, "function": {**function, "arguments": json.loads(function["arguments"])}}
    return call
