"""A model's small files: finding or downloading them, and the config and tokenizer that they hold."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from llm_bench.errors import RunError, UsageError, describe
from llm_bench.records import Message

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_SMALL_FILES = (
    *_TOKENIZERS,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "preprocessor_config.json",
    "chat_template.jinja",
)
_SMALL_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# In order of preference. Each is all the weights, or an index of their shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class RefusedConversation(UsageError):
    """The chat template does not take these roles in this order."""


def fetch(name: str, *, weights: bool = False, revision: str | None = None, token: Any = None) -> Path:
    """The folder that holds the model. A complete cached copy is used without touching the network."""
    path = Path(name).expanduser()
    if path.exists():
        return path.resolve()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise RunError(f"the model folder {name} does not exist. Give a folder or a hub id such as org/name.")
    repository = _HubRepository(name, revision=revision, token=token)
    folder = repository.complete_cached_folder(weights=weights)
    if folder is None:
        folder = repository.download_config()
        repository.download_small_files()
        if weights:
            repository.download_weights(folder)
    return folder


@dataclass(frozen=True)
class _HubRepository:
    """Its methods import huggingface_hub themselves, so that a model in a folder does not wait for the import."""

    name: str
    revision: str | None
    token: Any = field(repr=False)

    def _download(self, file: str, **options: Any) -> Path:
        import huggingface_hub as hub

        return Path(hub.hf_hub_download(self.name, file, revision=self.revision, token=self.token, **options))

    def complete_cached_folder(self, *, weights: bool) -> Path | None:
        with contextlib.suppress(OSError, ValueError):
            folder = self._download("config.json", local_files_only=True).parent
            if _has_tokenizer(folder) and (not weights or _has_weights(folder)):
                return folder
        return None

    def download_config(self) -> Path:
        """Returns the folder in the cache, where the other files then arrive."""
        import huggingface_hub as hub

        try:
            return self._download("config.json").parent
        except hub.errors.GatedRepoError:
            raise RunError(f"the model {self.name} is gated. Accept its terms on the hub, then set HF_TOKEN.") from None
        except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
            raise RunError(
                f"the model {self.name} was not found as a folder, in the cache or on the hub "
                f"({type(error).__name__}). Check the name and the network; a private or gated model needs HF_TOKEN."
            ) from None

    def download_small_files(self) -> None:
        import huggingface_hub as hub

        try:
            hub.snapshot_download(self.name, revision=self.revision, token=self.token, allow_patterns=_SMALL_PATTERNS)
        except (OSError, hub.errors.HfHubHTTPError):
            # Some mirrors serve files but cannot list them.
            for file in _SMALL_FILES:
                with contextlib.suppress(OSError, hub.errors.HfHubHTTPError):
                    self._download(file)

    def download_weights(self, folder: Path) -> None:
        import huggingface_hub as hub

        for file in _WEIGHT_FILES:
            with contextlib.suppress(hub.errors.EntryNotFoundError):
                self._download(file)
                for shard in _shards(folder / file):
                    self._download(shard)
                break
        if not _has_weights(folder):
            raise RunError(
                f"cannot download the weights of {self.name}. Give a folder, or set backend.no_weights=true."
            )


def _shards(file: Path) -> set[str]:
    """The files that an index names. A file that holds the weights itself has none."""
    if file.suffix != ".json":
        return set()
    index = json.loads(file.read_text())
    return set(index["weight_map"].values())


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZERS)


def _has_weights(folder: Path) -> bool:
    for file in _WEIGHT_FILES:
        if (folder / file).exists() and all((folder / shard).exists() for shard in _shards(folder / file)):
            return True
    return False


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
        if not tokenizer and folder and _has_tokenizer(folder):
            self.tokenizer_folder = folder
        self.max_len = max_len
        self.trust_remote_code = trust_remote_code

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

    @property
    def declared_len(self) -> int | None:
        """The config's limit, unless rope scaling may stretch it: then only the engine knows."""
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}
        if rope.get("factor"):
            return None
        return self.config.get("max_position_embeddings")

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
        return list(self.tokenizer.encode(text, add_special_tokens=special).ids)

    def render(self, messages: list[Message]) -> str:
        """The messages as the model's chat template writes them."""
        from jinja2 import TemplateError

        self.tokenizer  # noqa: B018 - raises the clearer error when there is none
        if not self._wrapper.chat_template:
            raise UsageError("the workload holds messages, but the model has no chat template. Use `prompt` rows.")
        try:
            return str(self._wrapper.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except TemplateError as error:
            raise RefusedConversation(f"the model's chat template refuses a conversation: {error}") from None
