"""Which server gets which key. Whatever a URL's host, the connection goes to a server on loopback."""

import pytest

from llm_bench.backends.http.access import Access
from llm_bench.backends.http.connection import Pool
from tests.helpers import error_of, in_process, spec_of

TWO = "scenario=serve", "scenario.num_requests=2", "scenario.warmup=0", "workload.output_len=1"


@pytest.fixture(autouse=True)
def key_and_loopback(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-usual")
    monkeypatch.setattr(Pool, "host", property(lambda pool: "127.0.0.1", lambda pool, host: None), raising=False)


@pytest.mark.parametrize(
    "url, is_sent",
    [
        ("https://api.openai.com/v1", True),
        ("https://eu.api.openai.com/v1", True),
        ("http://localhost:8000", True),
        ("http://127.0.0.2", True),
        ("http://[::1]:8000", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("https://api.openai.com@gpu.example/v1", False),
        ("http://127.0.0.1.example", False),
        ("http://192.0.2.7:8000", False),
    ],
)
def test_by_default_the_key_is_only_for_openai_and_loopback(url, is_sent):
    assert Access(url).credentials(None) == ({"authorization": "Bearer sk-usual"} if is_sent else {})


@pytest.mark.parametrize("proxy, is_sent", [("http://localhost:3128", True), ("http://proxy.example:3128", False)])
def test_loopback_behind_a_proxy_is_this_machine_only_if_the_proxy_is_here(proxy, is_sent):
    assert bool(Access("http://127.0.0.1:8000", proxy).credentials(None)) == is_sent


@pytest.mark.parametrize("keys, given", [((), None), (("backend.api_key_env=OPENAI_API_KEY",), "Bearer sk-usual")])
def test_each_url_is_judged_alone_unless_the_variable_is_named(scripted, tmp_path, keys, given):
    seen = {}
    scripted.refusal = lambda headers, path: seen.update({headers["host"].split(":")[0]: headers["authorization"]})
    urls = [scripted.url, scripted.url.replace("127.0.0.1", "gpu.example")]
    assert in_process(tmp_path, "backend=openai", f"backend.base_url={urls}", *TWO, *keys).ok
    assert seen == {"127.0.0.1": "Bearer sk-usual", "gpu.example": given}


@pytest.mark.parametrize("lists_models", [False, True])
def test_a_401_names_the_key_to_set(paced, quirky, tmp_path, lists_models):
    server = quirky("echo-key") if lists_models else paced("--api-key", "sk-usual")
    url = server.url.replace("127.0.0.1", "gpu.example")
    error = error_of(in_process(tmp_path, "backend=openai", f"backend.base_url={url}", *TWO))
    assert "HTTP 401" in error and "Set backend.api_key_env" in error


def test_naming_the_usual_variable_changes_no_id():
    assert spec_of("backend=openai").run_id == spec_of("backend=openai", "backend.api_key_env=OPENAI_API_KEY").run_id
