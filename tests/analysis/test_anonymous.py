"""What a baseline's texts keep, and what they lose."""

from types import SimpleNamespace

import pytest

from llm_bench.analysis.results.baseline import Anonymiser

RECORD = SimpleNamespace(
    hardware=SimpleNamespace(host="box1.example"),
    keys=SimpleNamespace(backend=SimpleNamespace(base_url="http://<redacted>@gpu7.example:8000/v1")),
    config={"workload": {"path": "data/my rows.csv"}, "backend": {"model": "/home/a b/m"}},
)


@pytest.mark.parametrize(
    "text, expected",
    [
        ("20 tokens/s of org/name at http://127.0.0.1:80/a/b, for /v1/completions", None),
        ("box1 cannot reach gpu7.example:8000 or 10.0.0.9.", "<host> cannot reach <host>:8000 or <host>."),
        ("data/my rows.csv, line 2; /home/a b/m/config.json", "<path>, line 2; <path>/config.json"),
        ("./run -v /a:/b --m=~/m.gguf -I/c 2>/d/log", "<path> -v <path>:<path> --m=<path>/m.gguf -I<path> 2><path>"),
        ('File "/a b/c.py" at unix:///tmp/s on GPU-12ab-34cd', 'File "<path>/c.py" at <path> on <gpu>'),
    ],
)
def test_a_text_names_no_machine_and_no_path(text, expected):
    assert Anonymiser([RECORD]).text(text) == (expected or text)
