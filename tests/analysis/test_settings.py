"""Which differences between the settings of an experiment's launches are pointed out."""

import pytest

import llm_bench
from tests.helpers import edit_info, found, planted


@pytest.mark.parametrize(
    "swept, setting, is_found",
    [
        ("backend.base_url", "replicas", False),
        ("backend.base_url", "server_version", False),
        ("backend.base_url", "max_model_len", True),
        ("backend.engine_args.tensor_parallel_size", "workers", False),
        ("backend.engine_args.kv_cache_dtype", "kv_cache_tokens", False),
        ("backend.engine_args.speculative_config.method", "num_speculative_tokens", False),
        ("backend.engine_args.enforce_eager", "max_num_seqs", True),
    ],
)
def test_a_setting_that_follows_from_a_swept_key_is_no_finding(tmp_path, template, swept, setting, is_found):
    planted(tmp_path, template, {1: [1], 2: [1]})
    for value in (1, 2):
        changes = {"swept": [swept], "settings": {setting: value}}
        edit_info(tmp_path / f"runs/{value}-r0", lambda info, changes=changes: info.update(changes))
    assert len(found(llm_bench.read(tmp_path), "settings_differ")) == is_found
