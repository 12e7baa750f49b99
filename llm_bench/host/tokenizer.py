"""A model's tokenizer and chat template. They are loaded only when a text needs them, since that takes seconds."""

from __future__ import annotations

import atexit
import contextlib
import fnmatch
import importlib.util
import json
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from llm_bench.errors import RunError, UsageError, describe
from llm_bench.host.download import Snapshot
from llm_bench.host.remote_object import RemoteObject
from llm_bench.records import Message

_MISTRAL_FILES = ("tekken.json", "tokenizer.model.v*")
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", *_MISTRAL_FILES)
# transformers builds most tokenizers anew from their vocabulary, with rules that differ from tokenizer.json's. It takes
# the file as it is for these classes, in these types of model, if the settings hold no key but these.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
PLAIN_MODEL_TYPES = ("llama", "llama4", "gpt_oss", "bert", "idefics3")
_TOKEN_KEYS = ("bos_token", "eos_token", "pad_token", "unk_token")
_PLAIN_KEYS = {
    *_TOKEN_KEYS, "tokenizer_class", "added_tokens_decoder", "backend", "chat_template", "clean_up_tokenization_spaces",
    "model_input_names", "model_max_length", "padding_side",
}  # fmt: skip
# transformers corrects the class of these tokenizers, but only if it is given the hub id, and not a folder.
KNOWN_BY_ID = (
    "deepseek-ai/deepseek-r1-distill-llama-*", "deepseek-ai/deepseek-coder-*", "allenai/dolma2-tokenizer",
    "google/umt5-small", "naver-clova-ix/donut-*", "salesforce/blip2-opt-*", "salesforce/blip2-flan-t5-*",
    "salesforce/instructblip-flan-t5-*", "stepfun-ai/step-3.7-*",
)  # fmt: skip
_NO_TEMPLATE = "the workload holds messages, but the model has no chat template. Use rows with a prompt."


class RefusedConversation(UsageError):
    """The chat template does not take these roles in this order."""


class NoChatTemplate(UsageError):
    def __init__(self, message: str = _NO_TEMPLATE) -> None:  # unpickling passes one
        super().__init__(message)


class Vocabulary(NamedTuple):
    size: int
    special_ids: frozenset[int]


class Loader(NamedTuple):
    """A subclass of `Loaded` by its name, so that only the process that uses it imports its library."""

    library: str
    target: str
    args: tuple[Any, ...]


def has_tokenizer(files: Snapshot, trust_remote_code: bool = False) -> bool:
    """With none of the usual files, its settings may name code that reads others."""
    return files.has(*_FILES) or (files.has("tokenizer_config.json") and (trust_remote_code or not _names_code(files)))


def _names_code(files: Snapshot) -> bool:
    return "auto_map" in (files.read("tokenizer_config.json") or {})


def is_known_by_id(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in KNOWN_BY_ID)


def is_mistrals(files: Snapshot) -> bool:
    """Whether vLLM takes Mistral's own tokenizer, whatever else lies beside it."""
    return files.is_mistral and files.has(*_MISTRAL_FILES)


class Tokenizer:
    """Gives what the `loader`'s tokenizer gives, but by the bare `tokenizers` library where that is the same.

    With `is_apart`, the loader runs in another process, so that an engine's start still pays for its own imports.
    """

    def __init__(
        self, files: Snapshot, loader: Loader | None = None, *, is_custom: bool = False, is_apart: bool = False
    ) -> None:
        self._files, self._is_custom, self._is_apart = files, is_custom, is_apart
        self._loader = loader or by_transformers(files)
        self._loaded: Loaded | RemoteObject | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads its own."""
        return Tokenizer, (self._files, self._loader), {"_is_custom": self._is_custom, "_is_apart": self._is_apart}

    def move_in(self, loaded: Loaded | None = None) -> None:
        """From now on it runs in this process, and as `loaded`, if the engine has one to share."""
        if isinstance(self._loaded, RemoteObject):
            self._loaded.process.kill()  # it would take a second to end, which the engine's start would be charged
            self._loaded = None
        self._is_apart, self._loaded = False, loaded or self._loaded

    def load(self) -> None:
        if not self.is_plain:
            self._call("decode", [], True)

    def _call(self, method: str, *args: Any) -> Any:
        library, target, arguments = self._loader
        if self._loaded is None and self._is_apart and library not in sys.modules:
            self._loaded = RemoteObject("tokenizer", target, *arguments)
            atexit.register(self._loaded.close)  # or multiprocessing would wait for it for ever
        self._loaded = self._loaded or pkgutil.resolve_name(target)(*arguments)
        if isinstance(self._loaded, RemoteObject):
            return self._loaded.call(method, *args)
        return getattr(self._loaded, method)(*args)

    @cached_property
    def _bare(self) -> Any:
        import tokenizers

        if self._is_custom or not self._files.has("tokenizer.json"):
            return None
        bare = tokenizers.Tokenizer.from_file(str(self._files.folder / "tokenizer.json"))
        # Some published tokenizers cut or pad every text.
        bare.no_truncation()
        bare.no_padding()
        return bare

    @cached_property
    def is_plain(self) -> bool:
        files = self._files
        settings = files.read("tokenizer_config.json") or {}
        if (
            is_mistrals(files)
            or files.has("added_tokens.json", "sentence_bert_config.json")
            or settings.get("tokenizer_class") not in _PLAIN_CLASSES
            or (files.read("config.json") or {}).get("model_type") not in PLAIN_MODEL_TYPES
            or not self._bare
        ):
            return False
        settings |= files.read("special_tokens_map.json") or {}
        added = {str(id): token for id, token in self._bare.get_added_tokens_decoder().items()}
        named = [token["content"] if isinstance(token := settings.get(key), dict) else token for key in _TOKEN_KEYS]
        return (
            settings.keys() <= _PLAIN_KEYS
            and set(named) <= {None, *(token.content for token in added.values())}
            and all(
                getattr(added.get(id), key, None) == value
                for id, token in settings.get("added_tokens_decoder", {}).items()
                for key, value in token.items()
            )
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        """tokenizer.json has the right ids even where it has the wrong rules, so prompts of ids load nothing more."""
        if self._bare:
            return Vocabulary(self._bare.get_vocab_size(), frozenset(self._bare.get_added_tokens_decoder()))
        return Vocabulary(*self._call("vocabulary"))

    def encode_all(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        if self.is_plain:  # Unlike `encode`, this lets other threads run meanwhile, such as the driver's.
            return [each.ids for each in self._bare.encode_batch(texts, add_special_tokens=special)]
        return list(self._call("encode_all", texts, special))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        if self.is_plain:
            return str(self._bare.decode(ids, skip_special_tokens=skip_special_tokens))
        known = [id for id in ids if id < self.vocabulary.size]  # a model's last rows may stand for no token
        return str(self._call("decode", known, skip_special_tokens))

    def render(self, messages: list[Message], params: Mapping[str, Any]) -> str | list[int]:
        rendered: str | list[int] = self._call("render", messages, params)
        return rendered


class Loaded:
    """A tokenizer with transformers' methods, which vLLM's have too."""

    tokenizer: Any

    def vocabulary(self) -> Vocabulary:
        added: dict[str, int] = getattr(self.tokenizer, "get_added_vocab", dict)()
        return Vocabulary(len(self.tokenizer), frozenset({*self.tokenizer.all_special_ids, *added.values()}))

    def encode_all(self, texts: Sequence[str], special: bool) -> list[list[int]]:
        return [self.tokenizer.encode(text, add_special_tokens=special) for text in texts]

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=skip_special_tokens))

    def render(self, messages: list[Message], params: Mapping[str, Any]) -> str | list[int]:
        raise NotImplementedError


def by_transformers(files: Snapshot, trust_remote_code: bool = False) -> Loader:
    return Loader("transformers", f"{__name__}.FromTransformers", (files, trust_remote_code))


class FromTransformers(Loaded):
    """Of the class that vLLM would choose."""

    def __init__(self, files: Snapshot, trust_remote_code: bool) -> None:
        import transformers

        # Without its library, a tokenizer.json is the publisher's own conversion of Mistral's tokenizer.
        self._gives_ids = is_mistrals(files) and bool(importlib.util.find_spec("mistral_common"))
        if is_mistrals(files) and not (self._gives_ids or files.has("tokenizer.json")):
            raise RunError(f"the tokenizer of {files.name} is Mistral's own. Run: pip install mistral-common")
        is_code = _names_code(files)
        try:
            if self._gives_ids:
                self.tokenizer = transformers.MistralCommonBackend.from_pretrained(files.folder)
            elif is_known_by_id(files.name) or (is_code and not trust_remote_code and files.has("tokenizer.json")):
                self.tokenizer = transformers.TokenizersBackend.from_pretrained(files.folder)
            else:
                keys = {"trust_remote_code": trust_remote_code, "mistral_format": False}
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(files.folder, **keys)
        except (OSError, ValueError, ImportError) as error:
            raise RunError(f"cannot load the tokenizer of {files.name}: {describe(error)}") from None

    def render(self, messages: list[Message], params: Mapping[str, Any]) -> str | list[int]:
        options = {"add_generation_prompt": True, "tools": params.get("tools"), "return_dict": False}
        if not self._gives_ids:
            if not self.tokenizer.chat_template:
                raise NoChatTemplate
            messages = [_for_template(message) for message in messages]
            options |= params.get("chat_template_kwargs", {}) | {"tools": params.get("tools"), "chat_template": None}
        try:
            rendered: str | list[int] = self.tokenizer.apply_chat_template(
                messages, **options | {"tokenize": self._gives_ids}
            )
        except Exception as error:  # A template is a program, which may raise anything.
            raise RefusedConversation(f"the model's chat template refuses a conversation: {error}") from None
        return rendered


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
