"""`backend=command`, on a server with known timing and on real llama.cpp."""

import json
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

import llm_bench
from llm_bench.host.model import Model
from tests import tiny_gguf, tiny_model
from tests.helpers import (
    COMMAND,
    ROOT,
    cli,
    error_of,
    figure,
    file_of,
    found,
    in_process,
    measured_requests,
    need_module,
    need_program,
    raw,
    rows,
    saved_outputs,
    snapshot,
    spec_of,
    wait_for,
)

PACED = f"{sys.executable} {ROOT / 'tests/paced_server.py'} --port {{port}} --ttft-ms 40 --itl-ms 8"
SHORT = "scenario.iterations=1", "scenario.warmup=0", "workload.output_len=4"


def command(text):
    return "backend=command", f"backend.command={json.dumps(text)}"


def running(marker):
    return [process for process in psutil.process_iter(["cmdline"]) if marker in (process.info["cmdline"] or ())]


@pytest.mark.parametrize(
    "text, cause",
    [
        (
            "no-such-server --port {port}",
            "status 127 before it answered on port .*no-such-server.* not found",
        ),
        ("echo starting; echo 'error: no such model' >&2; echo bye; exit 3 # {port}", "It said: error: no such model"),
        ("true {port}", "must keep it in the foreground"),
        (["no-such-server", "{port}"], "cannot run no-such-server: No such file"),
    ],
)
def test_a_server_that_does_not_start_gives_its_cause(tmp_path, text, cause):
    assert re.search(cause, error_of(in_process(tmp_path, *command(text))))


def test_a_command_needs_a_place_for_its_port():
    with pytest.raises(llm_bench.UsageError, match=r"must have \{port\}"):
        spec_of(*command("llama-server"))


def test_a_port_that_is_taken_is_not_measured(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        results = in_process(tmp_path, *command("sleep 60"), f"backend.port={other.getsockname()[1]}")
    assert "is in use" in error_of(results)


@pytest.mark.parametrize("as_list", [False, True])
def test_a_key_on_the_command_line_is_masked_and_is_no_part_of_the_id(as_list):
    def spec(key):
        words = ["env", f"HF_TOKEN={key}", "serve", "--api-key", key, "--max-tokens", "64", "--port={port}"]
        return spec_of(*command(words if as_list else " ".join(words)))

    assert "k3y" not in str(spec("k3y").public) and "64" in str(spec("k3y").public)
    assert (spec("k3y").case_id, spec("k3y").label) == (spec("other").case_id, "serve")


@pytest.mark.slow
@pytest.mark.timing
def test_it_is_started_metered_and_stopped(model, nvml, tmp_path):
    """The server leaves a daemon behind, and tells the stand-in driver that it is on the last two GPUs."""
    marker = "600.16"
    text = f"(setsid sleep {marker} &); echo $$ > {tmp_path}/pid; exec {PACED} --model m --api-key sk-given-0123"
    keys = *SHORT, "workload.output_len=200", f"backend.tokenizer={model}", f"output_dir={tmp_path / 'out'}"
    done = cli(*command(text), *keys, env=nvml(OPENAI_API_KEY="sk-given-0123"))
    assert done.returncode == 0, done.stderr
    results = llm_bench.read(tmp_path / "out")
    assert figure(results, "tpot", "p50") == pytest.approx(0.008, rel=0.1)
    assert figure(results, "gpu_power") == pytest.approx(500, rel=0.1)
    assert figure(results, "host_memory") > 0 and figure(results, "load_time") > 0
    assert results.runs["vllm"].isna().all()
    files = snapshot(tmp_path / "out")
    assert b"[replica 0] http://127.0.0.1:" in next(data for path, data in files.items() if path.name == "engine.log")
    assert b"sk-given" not in b"".join(files.values())
    assert not running(marker) and not psutil.pid_exists(int((tmp_path / "pid").read_text()))


@pytest.mark.slow
def test_energy_is_unknown_if_the_machines_gpus_may_be_part_of_it(nvml, tmp_path):
    keys = *SHORT, "workload.output_len=200", f"output_dir={tmp_path / 'out'}"
    assert cli(*command(f"{PACED} --model m"), *keys, env=nvml()).returncode == 0
    (row,) = rows(llm_bench.read(tmp_path / "out").summary, "energy_per_token").to_dict("records")
    assert row["value"] != row["value"] and "meters.gpus" in row["note"]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["command", "server"])
def test_killing_either_side_leaves_nothing_running(tmp_path, victim):
    marker, log = f"m-{victim}-16", tmp_path / "log"
    keys = (
        *command(f"{PACED} --model {marker} --log {log}"),
        "scenario.iterations=9999",
        f"output_dir={tmp_path / 'out'}",
    )
    with subprocess.Popen([*COMMAND, *keys], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        wait_for(lambda: log.exists() and log.stat().st_size, 60)
        (server,) = running(marker)
        (process if victim == "command" else server).send_signal(signal.SIGKILL)
        output, _ = process.communicate(timeout=60)
    wait_for(lambda: not running(marker), 10)
    assert victim == "command" or "during the launch" in output


@pytest.mark.slow
def test_servers_that_refuse_the_defaults_take_turns(model, tmp_path):
    quirky = f"{sys.executable} {ROOT / 'tests/quirky_server.py'} --port {{port}} --mode ${{backend.name}}"
    sweep = (
        "backend.name=plain,text-only,strict",
        "interleave=true",
        "scenario.warmup=1",
        f"backend.model={model}",
        "meters.energy=false",
    )
    results = llm_bench.run(overrides=[*command(quirky), *SHORT, *sweep], output_dir=tmp_path, quiet=True)
    assert results.ok and found(results, "not_interleaved").empty
    rounds = [raw(results, "trials.csv", run).query("kind == 'measure'")["round"].tolist() for run in range(3)]
    assert rounds[0] == rounds[1] == rounds[2]
    assert [record.setting("prompt_form") for record in results.records.values()] == ["ids", "text", "ids"]


@pytest.fixture(scope="module")
def gguf(model, tmp_path_factory):
    need_module("gguf")
    return tiny_gguf.build(model, tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.mark.engine
@pytest.mark.parametrize("route", ["completions", "chat"])
def test_llama_cpp_fails_none_of_200_and_its_log_has_the_same_counts(model, gguf, tmp_path, route):
    text = f"{need_program('llama-server')} -m {gguf} --host 127.0.0.1 --port {{port}} -np 4 -c 4096 -t 1"
    load = "scenario=serve", "scenario.num_requests=200", "scenario.concurrency=6", "scenario.warmup=0"
    lengths = "workload.input_len=64", "workload.output_len=24", "workload.output_spread=0.3"
    keys = [*command(text), f"backend.model={model}", f"backend.endpoint={route}", *load, *lengths]
    results = llm_bench.run(overrides=keys, output_dir=tmp_path, quiet=True)
    assert (figure(results, "requests_ok"), figure(results, "requests_failed")) == (200, 0)
    requests, log = measured_requests(results), next(tmp_path.glob("runs/*/engine.log")).read_text()

    def logged(phase):
        return sorted(map(int, re.findall(rf"(?<!prompt ){phase} time =.*?/ +(\d+) tokens", log)))

    assert sorted(requests["output_tokens"]) == sorted(requests["planned_output_tokens"]) == logged("eval")
    assert sorted(requests["prompt_tokens"] - requests["cached_tokens"]) == logged("prompt eval")
    assert results.runs["server"].tolist() == ["llamacpp"]
    assert not {"wrong_length", "counts_clash", "not_forced"} & set(results.checks["check"])


@pytest.mark.engine
def test_llama_cpp_honours_the_fields_of_its_dialect(model, gguf, tmp_path):
    text = f"{need_program('llama-server')} -m {gguf} --host 127.0.0.1 --port {{port}} -np 1 -c 1024 -t 1"
    a, b = (Model(model).encode(letter)[0] for letter in "ab")
    only_a = {"logit_bias": {a: 60, b: 50}}
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": 7}}}
    fields = (
        only_a,
        only_a | {"stop": "aaa"},
        only_a | {"repetition_penalty": 2},
        {"response_format": schema, "max_tokens": 200},
    )
    file = file_of(tmp_path, *({"prompt": "do", "max_tokens": 8} | each for each in fields))
    keys = *command(text), f"backend.model={model}", "backend.endpoint=chat", "scenario=job", *file
    results = in_process(tmp_path / "out", *keys, "workload.save_outputs=true", "scenario.cold_caches=false")
    plain, stopped, penalised, formatted = (line["text"] for line in saved_outputs(results))
    assert (plain, stopped, formatted.strip()) == ("a" * 8, "", "7") and "b" in penalised


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.extended
def test_the_example_compares_vllm_with_llama_cpp(model, gguf, tmp_path, monkeypatch):
    need_module("vllm")
    monkeypatch.setenv("GGUF", str(gguf))
    monkeypatch.setenv("PATH", need_program("llama-server").rpartition("/")[0], prepend=":")
    weights = tiny_model.with_weights(model, tmp_path / "model")
    keys = [f"backend.model={weights}", "repeat=0", "meters.energy=false"]
    results = llm_bench.run("vllm_and_llama_cpp", keys, config_dir=ROOT / "examples", output_dir=tmp_path / "out")
    assert results.ok, results.runs["error"].tolist()
    assert rows(results.summary, "output_tokens")["value"].nunique() == 1
    assert sorted(set(results.summary["backend"])) == ["command", "vllm"]


@pytest.mark.slow
def test_a_strict_server_without_a_tokenizer_can_take_turns(tmp_path):
    quirky = f"{sys.executable} {ROOT / 'tests/quirky_server.py'} --port {{port}} --mode strict --model m"
    sweep = "backend.name=a,b", "interleave=true", "meters.energy=false"
    assert llm_bench.run(overrides=[*command(quirky), *SHORT, *sweep], output_dir=tmp_path, quiet=True).ok
