"""A model from the hub's cache. The tests run with HF_HUB_OFFLINE set."""

import json

import huggingface_hub.constants
import pytest

from llm_bench.errors import RunError
from llm_bench.host.download import fetch

COMMIT = "a" * 40


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """org/tiny with its config, its tokenizer and one of two shards."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--org--tiny"
    folder = repository / "snapshots" / COMMIT
    folder.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    for name in ("config.json", "tokenizer.json", "one.safetensors"):
        (folder / name).write_text("{}")
    shards = {"a": "one.safetensors", "b": "two.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return folder


def test_a_complete_cached_model_needs_no_word_with_the_hub(cached, monkeypatch):
    monkeypatch.setattr(huggingface_hub.HfApi, "repo_info", lambda *_, **__: pytest.fail("the hub was asked"))
    assert fetch("org/tiny") == cached
    (cached / "two.safetensors").touch()
    assert fetch("org/tiny", weights=True) == cached


def test_a_missing_shard_and_a_missing_model_are_named(cached):
    with pytest.raises(RunError, match="cannot download the weights of org/tiny"):
        fetch("org/tiny", weights=True)
    with pytest.raises(RunError, match="org/other was not found as a folder, in the cache or on the hub"):
        fetch("org/other")
