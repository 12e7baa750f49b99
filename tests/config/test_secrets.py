"""Secrets are masked wherever they turn up, and masking changes nothing else."""

import json
import string
import sys
from base64 import b64encode
from types import SimpleNamespace
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import llm_bench
from llm_bench.backends.http.exchange import error_text
from llm_bench.cli import execute
from llm_bench.config.overrides import spelled
from llm_bench.config.secrets import Redactor, is_same
from llm_bench.experiment.sweep import compose
from llm_bench.launch.spec import LaunchSpec
from llm_bench.workflows.tune.report import serve_line
from tests.helpers import QUIET, error_of, in_process, printed, snapshot, spec_of

FEW = "scenario=serve", "scenario.num_requests=2", "scenario.warmup=0", "workload.output_len=2"
# No four of these characters in a row are in a config or in the text around a secret.
SIGNS = "QXZJ" + string.digits[5:] + '+/=&%"\\<'
PLACES = {
    "header": lambda secret: {"headers": {"Authorization": f"Bearer {secret}"}},
    "header's key": lambda secret: {"headers": {"x-functions-key": secret}},
    "password": lambda secret: {"base_url": f"http://bob:{quote(secret, safe='')}@127.0.0.1"},
    "login alone": lambda secret: {"base_url": [f"http://{quote(secret, safe='')}@127.0.0.1"]},
    "query": lambda secret: {"base_url": f"http://127.0.0.1/?api-version=1&sig={quote(secret, safe='')}"},
    "camel case": lambda secret: {"extra_body": {"accessToken": secret}},
    "list": lambda secret: {"extra_body": {"api_keys": [secret]}},
    "numbered": lambda secret: {"extra_body": {"api_key_2": secret}},
    "short name": lambda secret: {"extra_body": {"db_pass": secret}},
    "nested": lambda secret: {"extra_body": {"credentials": {"id": secret}}},
}


@st.composite
def secrets(draw):
    length = draw(st.integers(4, 40) | st.integers(400, 6000))
    return "".join(draw(st.randoms(use_true_random=True)).choices(SIGNS, k=length))


def leaks(secret, text):
    return any(secret[place : place + 4] in text for place in range(len(secret) - 3))


@given(secrets(), st.sampled_from(list(PLACES)), st.integers(0, 600), st.sampled_from([str, json.dumps, repr, quote]))
@settings(max_examples=150)
def test_no_piece_of_a_secret_of_any_length_or_place_is_left(secret, place, offset, encode):
    config = {"backend": PLACES[place](secret)}
    redactor = Redactor(config)
    echo = f"{'n' * offset} wrong key {encode(secret)} given"
    for text in (str(redactor.tree(config)), error_text(json.dumps({"error": echo}).encode(), redactor)):
        assert not leaks(secret, text) and not leaks(quote(secret), text)


@given(secrets(), st.sampled_from(list(PLACES)[:5]))
@settings(max_examples=25)
def test_a_credential_is_no_part_of_an_id(secret, place):
    one, other = (LaunchSpec.of({"backend": {"name": "openai", **PLACES[place](key)}}) for key in (secret, "other"))
    assert (one.case_id, one.run_id) == (other.case_id, other.run_id)


def test_a_key_that_the_server_has_cut_short_is_masked_too():
    key = "".join(f"{number:03}k" for number in range(100))
    text = Redactor({"backend": {"headers": {"api-key": key}}}).text(f"bad: {key[:100]}... or {key[203:290]}.")
    assert text == "bad: <redacted>... or <redacted>."


@pytest.mark.slow
@pytest.mark.parametrize("login", ["", "bob:pw123@", "sk-T0KEN-in-url:x@"])
def test_what_a_server_echoes_reaches_no_file_and_no_terminal(scripted, tmp_path, monkeypatch, login):
    key = "sk-" + "Qz7" * 166
    monkeypatch.setenv("OPENAI_API_KEY", "" if login else key)
    scripted.refusal = lambda headers, path: f"\x1b[2J\x00 wrong key: {headers['authorization']}"
    url = scripted.url.replace("//", f"//{login}")
    results = in_process(tmp_path, "backend=openai", f"backend.base_url='{url}'", *FEW)
    everything = printed(llm_bench.report(tmp_path)).encode()
    everything += b"".join(data for path, data in snapshot(tmp_path).items() if path.suffix != ".gz")
    assert "wrong key: B" in error_of(results) and r"\x1b[2J\x00" in error_of(results)
    hidden = [b"Qz7Qz7", b"pw123", b"T0KEN", b"\x1b", b"\x00", b64encode(login[:-1].encode() or b"none")[:-2]]
    assert [secret for secret in hidden if secret in everything] == []


@pytest.mark.parametrize(
    "args",
    [
        ["backend.base_url='htp://bob:pw9Z@host'"],
        ["backend.base_url='bob:pw9Z@host:8000'"],
        ["backend.base_url='http://bob:pw9Z/#x@host'"],
        ["backend.base_url='http://host:80x?key=pw9Z'"],
        ["backend.headers='Authorization: Bearer pw9Z'"],
        ["backend.headers.Authorization=Bearer", "pw9Z"],
        ["http://bob:pw9Z@host"],
        ["Authorization: Bearer pw9Z"],
        ["""backend.extra_body='{"api_key": "pw9Z",}'"""],
        ['backend.extra_body={"api_key": "pw9Z", "ü": 1}'],
    ],
)
def test_a_config_error_prints_no_secret(capsys, args):
    assert execute(["--cfg", "job", "backend=openai", *args]) == 2
    assert "pw9Z" not in capsys.readouterr().err


def test_a_secret_in_pasted_json_is_masked():
    (launch,) = compose("default", None, ["backend=openai", 'backend.extra_body={"api_key": "pw9Z"}'], False).launches
    assert (
        launch.config["backend"]["extra_body"] == {"api_key": "pw9Z"}
        and "pw9Z" not in f"{launch.public}{launch.command}"
    )


def test_a_mistaken_flags_value_is_not_printed(capsys):
    assert execute(["--api-key", "pw9Z"]) == 2
    error = capsys.readouterr().err
    assert "--api-key" in error and "pw9Z" not in error


@pytest.mark.parametrize(
    "variable, value",
    [("CACHE_KEY", "server"), ("OPENAI_API_KEY", "ollama"), ("HF_TOKEN", "llama3"), ("MODEL_KEY", "ollama/llama3")],
)
def test_the_environment_changes_no_id_and_no_harmless_value(monkeypatch, variable, value):
    keys = "backend.serving_mode=server", "backend.model=ollama/llama3"
    plain = spec_of(*keys)
    monkeypatch.setenv(variable, value)
    spec = spec_of(*keys)
    assert (spec.case_id, spec.run_id, spec.public) == (plain.case_id, plain.run_id, plain.config)
    assert Redactor(spec.config).text("the server lacks ollama/llama3") == "the server lacks ollama/llama3"


@pytest.mark.parametrize("query", ["api-version=2024-02-0", "tenant=department-"])
def test_urls_that_differ_only_in_their_query_are_two_cases(query):
    urls = f"backend.base_url='http://127.0.0.1/?{query}1','http://127.0.0.1/?{query}2'"
    one, other = compose("default", None, ["backend=openai", urls], multirun=True).launches
    assert one.label != other.label and "department" not in one.label
    assert (query in one.label) == query.startswith("api-version")


def test_cases_that_differ_only_in_a_password_are_refused_and_not_dropped():
    urls = "backend.base_url='http://bob:one1@127.0.0.1','http://bob:two2@127.0.0.1'"
    with pytest.raises(llm_bench.UsageError, match=r"only in a secret in backend\.base_url"):
        compose("default", None, ["backend=openai", urls], multirun=True)


def test_a_variable_that_holds_a_command_line_is_recorded_by_its_fingerprint():
    variables = {"VLLM_ARGS": "--api-key sk-made-up", "VLLM_API_KEY": "k", "OMP_NUM_THREADS": "4"}
    args, key, threads = Redactor({}).variables(variables).values()
    assert (args[:-6], key, threads) == ("<redacted>~", "<redacted>", "4")


def test_one_cookie_of_several_is_masked():
    assert "Zq7Zq7" not in Redactor({"backend": {"headers": {"Cookie": "id=Zq7Zq7; theme=dark"}}}).text("bad Zq7Zq7")


def launch_of(command, *overrides):
    return spec_of("backend=command", "backend.port=9", f"backend.command={spelled(command)}", *overrides)


@pytest.mark.parametrize(
    "command",
    [
        "SGLANG_KEY=s3cr3t serve kept",
        "DB_PASS='s3cr3t s3cr3t' PGPASSWORD=s3cr3t MYKEY=s3cr3t serve kept",
        "USE_API_KEY=s3cr3t ENABLE_AUTH='s3cr3t' serve --use-auth-token=s3cr3t kept",
        """serve --extra '{"use_auth_token": "s3cr3t", "b": "kept"}'""",
        "serve --key s3cr3t kept",
        "serve --hf-token \\\n s3cr3t kept",
        "serve --admin-key=s3cr3t --x kept",
        "serve --api-key 'it'\\''s s3cr3t' --x kept",
        """serve --extra '{"a": "kept", "api_key": "s3cr3t, s3cr3t", "b": {"tokens": "kept", "key": "s3cr3t"}}'""",
        'serve --extra "{\\"apiKey\\":\\"s3cr3t\\",\\"b\\":\\"kept\\"}"',
        """serve --extra '{"api_keys": ["s3cr3t", "s3cr3t"], "b": "kept"}'""",
        'curl -H "Authorization: Bearer s3cr3t" kept',
        "curl -H 'X-Api-Key: s3cr3t' -H 'Cookie: a=s3cr3t; b=s3cr3t' -H 'Accept: kept'",
        "serve --model https://bob:s3cr3t@host/kept?token=s3cr3t",
        "docker run --env=HF_TOKEN=s3cr3t -e 'DB_PASS=a s3cr3t' kept",
        "llama-server -hft s3cr3t",
        "curl -H Authorization:s3cr3t --header=X-Api-Key:s3cr3t kept",
        "HF_TOKEN_READ=s3cr3t OPENAI_KEY_PROD=s3cr3t DBPASS=s3cr3t DB_PASS='$s3cr3t' serve --keys s3cr3t kept",
        "curl -u me:s3cr3t kept --user me:s3cr3t; docker login -u kept -p s3cr3t; sshpass -p s3cr3t kept",
        "cat > kept <<END\napi_key: s3cr3t\nmodel: kept\nEND",
        "serve --api-key first s3cr3t --other kept",
        "serve --api-key s3cr3t; echo kept",
        "serve --options a=kept,password=s3cr3t",
        "bash -c 'DB_PASS=s3cr3t kept --api-key s3cr3t' kept",
        ["serve", "--key", "s3cr3t s3cr3t", "kept", "--api-key", "s3cr3t", "s3cr3t", "--kept", "kept"],
        ["env", "DB_PASS=a s3cr3t", "kept", "-H", "Authorization: Basic s3cr3t", '{"token": "s3cr3t"}'],
        ["bash", "-c", "DB_PASS=s3cr3t kept"],
    ],
)
def test_a_secret_in_a_command_is_masked_and_is_no_part_of_its_id(command):
    launch, other = launch_of(command), launch_of(json.loads(json.dumps(command).replace("s3cr3t", "0ther")))
    assert "s3cr3t" not in f"{launch.public}{launch.public_case}{launch.command}{launch.label}"
    assert str(launch.public["backend"]["command"]).count("kept") == str(command).count("kept")
    assert launch.run_id == other.run_id
    assert "s3cr3t" not in Redactor(launch.config).text(f"+ {command}")


@pytest.mark.parametrize(
    "settings",
    [
        "--max-num-batched-tokens 512 --tokenizer org/name --cache-type-k q8_0 --max-total-tokens=9",
        "--ssl-keyfile /etc/k --ssl-key /etc/a.pem --api-key-file keys.txt --eos-token 2 --max-prefill-token 9",
        """--no-auth model --cache-key a --override '{"bos_token": "<s>", "fuse_pass": true, "num_key_heads": 8}'""",
        "--api-key $OF_MINE -v /secret:/x my/auth:latest --url http://host/?api-version=1 TOKENIZERS_PARALLELISM=1",
        """USE_API_KEY=1 NO_AUTH='off' --use-auth-token=no --enable-auth model --x '{"use_api_key": 0}'""",
        "--draft-token 4 --cache-type-key q8_0 --two-pass on --user 1000:1000 -p 80:80 HF_TOKEN_PATH=/t TOKEN_LIMIT=9",
    ],
)
def test_a_setting_that_only_looks_like_a_secret_stays(settings):
    launch = launch_of(command := f"serve {settings}")
    assert launch.public["backend"]["command"] == launch.identity.case["backend.command"] == command
    assert "<redacted>" not in launch.command


def test_what_came_from_the_environment_is_stored_by_its_name(monkeypatch):
    for name, value in {"A": "Zq7Zq7Zq7", "N": "4", "ROUTE": "chat", "SHA": "abc1234def"}.items():
        monkeypatch.setenv(name, value)
    keys = (
        "backend.extra_body.user=${oc.env:A}",
        "backend.model=${backend.extra_body.user}",
        "tags.commit=${oc.env:SHA}",
    )
    keys += "backend.endpoint=${oc.env:ROUTE}", "scenario.iterations='${oc.decode:${oc.env:N}}'"
    command = "serve --x ${oc.env:A} --threads ${oc.env:N} --slots 4 --y ${oc.env:UNSET,plain}"
    launch = launch_of(command, *keys)
    backend = launch.public["backend"]
    assert backend["command"] == "serve --x ${oc.env:A} --threads ${oc.env:N} --slots 4 --y plain"
    assert backend["model"] == backend["extra_body"]["user"] == "${oc.env:A}"
    assert (backend["endpoint"], launch.public["scenario"]["iterations"]) == ("chat", 4)
    assert launch.public["tags"] == {"commit": "abc1234def"} and "--x ${oc.env:A}" in launch.command
    assert Redactor(launch.config).text("it got Zq7Zq7Zq7 4 times") == "it got ${oc.env:A} 4 times"
    case = launch.public_case
    assert "Zq7" not in str(case) and is_same(case["backend.model"], "Zq7Zq7Zq7")
    monkeypatch.setenv("A", "another")
    assert not is_same(case["backend.model"], launch_of(command, *keys).public_case["backend.model"])


def test_json_from_the_environment_is_stored_by_its_name(monkeypatch):
    monkeypatch.setenv("BODY", '{"user": "Zq7Zq7", "top_k": 3}')
    launch = launch_of("serve", "backend.extra_body=${oc.env:BODY}")
    assert launch.public["backend"]["extra_body"] == {"user": "${oc.env:BODY}", "top_k": 3}
    assert "Zq7" not in str(launch.public_case)


@pytest.mark.slow
def test_no_file_of_a_launch_holds_its_commands_secrets(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OF_MINE", "Zq7Zq7-a")
    script = (
        "import os, sys; print(sys.argv, os.environ['DB_PASS'], os.environ['X']); sys.exit('error: ' + sys.argv[1])"
    )
    command = f'DB_PASS=Zq7Zq7-b {sys.executable} -c "{script}" ${{oc.env:OF_MINE}} --key Zq7Zq7-c --port {{port}}'
    keys = "backend=command", f"backend.command={spelled(command)}", "+hydra.job.env_set.X=${oc.env:OF_MINE}"
    assert execute([*keys, *QUIET, f"output_dir={tmp_path}"]) == 1
    everything = b"".join(snapshot(tmp_path).values()) + "".join(capsys.readouterr()).encode()
    assert b"Zq7Zq7" not in everything and b"It said: error: ${oc.env:OF_MINE}" in everything


def test_a_variables_name_cannot_become_a_command(capsys):
    assert execute(["--cfg", "job", "+hydra.job.env_set={A\\ touch\\ x:1}"]) == 2
    assert "has the name 'A touch x'" in capsys.readouterr().err


def test_serve_sh_quotes_values_and_leaves_variables_to_the_shell():
    record = SimpleNamespace(config={"backend": {"name": "vllm", "model": "${oc.env:MODELS}/a b"}})
    search = SimpleNamespace(variables={"A;touch x;B": "1", "C": "$(x)"})
    assert serve_line(record, search) == """C='$(x)' vllm serve "${MODELS}"'/a b'"""


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_login_of_a_proxy_is_masked(scheme):
    redactor = Redactor({"backend": {"proxy": f"{scheme}bob:pw9Zq7@127.0.0.1:3128"}})
    proxy = redactor.config()["backend"]["proxy"]
    assert proxy.endswith("<redacted>@127.0.0.1:3128") and "bob" not in proxy
    assert redactor.text(f"pw9Zq7, or Basic {b64encode(b'bob:pw9Zq7').decode()}") == "<redacted>, or Basic <redacted>=="


@pytest.mark.parametrize("name", ["HF_TOKEN_READ", "OPENAI_KEY_PROD", "DBPASS"])
def test_a_name_that_is_a_secret_in_a_command_is_one_in_the_environment(monkeypatch, name):
    (launch,) = compose("default", None, [f"+hydra.job.env_set.{name}=s3cr3t-Zq7"], False).launches
    assert "s3cr3t" not in launch.command
    monkeypatch.setenv(name, "s3cr3t-Zq7")
    assert Redactor({}).text("got s3cr3t-Zq7") == "got <redacted>"


def test_an_engines_variable_that_counts_tokens_is_recorded():
    variables = {"VLLM_SHARED_EXPERTS_STREAM_TOKEN_THRESHOLD": "4096"}
    assert Redactor({}).variables(variables) == variables
