"""Finds a model's files in a folder or in the hub's cache, and has the hub download those that are missing."""

from __future__ import annotations

import contextlib
import errno
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from llm_bench.errors import RunError

_TOKENIZERS = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
_NO_MODEL = (
    "the model {} was not found as a folder, in the cache or on the hub ({}). "
    "Check the name and the network; a private or gated model needs HF_TOKEN."
)
_NO_WEIGHTS = "cannot download the weights of {} ({}). Give a folder, or set backend.no_weights=true."


def fetch(name: str, *, weights: bool = False, revision: str | None = None, token: Any = None) -> Path:
    """The folder that holds the model. A complete cached copy is used without touching the network."""
    path = Path(name).expanduser()
    if path.exists():
        return path.resolve()
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise RunError(f"the model folder {name} does not exist. Give a folder or a hub id such as org/name.")
    import huggingface_hub as hub  # a model in a folder does not wait for this

    def download(files: list[str], failure: str = _NO_MODEL, **options: Any) -> Path:
        try:
            return Path(hub.snapshot_download(name, revision=revision, token=token, allow_patterns=files, **options))
        except hub.errors.GatedRepoError:
            raise RunError(f"the model {name} is gated. Accept its terms on the hub, then set HF_TOKEN.") from None
        except Exception as error:  # the hub lets its HTTP library's errors through
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise RunError(failure.format(name, type(error).__name__)) from None

    with contextlib.suppress(RunError):
        folder = download(["config.json"], local_files_only=True)
        if (folder / "config.json").exists() and has_tokenizer(folder) and (not weights or _has_weights(folder)):
            return folder
    folder = download(_SMALL_FILES)
    if not ((folder / "config.json").exists() or has_tokenizer(folder)):
        raise RunError(f"the hub's {name} has neither a config.json nor a tokenizer")
    if weights and not any(_has_weights(download(files, _NO_WEIGHTS)) for files in _forms_of_weights(folder)):
        raise RunError(_NO_WEIGHTS.format(name, "no whole set of them was found"))
    return folder


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZERS)


def _forms_of_weights(folder: Path) -> Iterator[list[str]]:
    """Each set of files that would be all the weights, the best first. A repository may hold several."""
    for whole in ("model.safetensors", "pytorch_model.bin"):
        yield [whole]
        if (index := folder / f"{whole}.index.json").exists():
            yield sorted(set(json.loads(index.read_text())["weight_map"].values()))


def _has_weights(folder: Path) -> bool:
    return any(all((folder / file).exists() for file in files) for files in _forms_of_weights(folder))
