"""Finds a model's files in a folder or in the hub's cache, and downloads those that are missing."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llm_bench.errors import RunError

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_SMALL_FILES = (
    *_TOKENIZERS,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
)
_SMALL_PATTERNS = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# In order of preference. Each is all the weights, or an index of their shards.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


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
            if has_tokenizer(folder) and (not weights or _has_weights(folder)):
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


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZERS)


def _has_weights(folder: Path) -> bool:
    for file in _WEIGHT_FILES:
        if (folder / file).exists() and all((folder / shard).exists() for shard in _shards(folder / file)):
            return True
    return False
