"""Launches that differ in anything that shapes them are never skipped, pooled or passed without a word."""

import os
import shutil
import subprocess
import sys

import pytest

import llm_bench
from llm_bench.config.inputs import LaunchInputs
from llm_bench.host import machine
from tests.helpers import QUIET, ROOT, edit_info, found, in_process, need_program, planted, printed, rows, spec_of

pytestmark = pytest.mark.slow
FEW = "scenario=serve", "scenario.num_requests=2", "scenario.warmup=0", "workload.output_len=2"


def rerun(folder, *overrides):
    return llm_bench.run("default", [*QUIET, *overrides], output_dir=folder, quiet=True)


@pytest.mark.parametrize(
    "change, words",
    [
        (lambda server, patch: patch.setenv("VLLM_USE_V2", "1"), "VLLM_USE_V2 unset, not 1"),
        (lambda server, patch: patch.setattr(machine, "cores", lambda: list(range(999))), "cpu_count .*, not 999"),
        (lambda server, patch: server.model.update(id="other"), "served model served, not other"),
        (lambda server, patch: setattr(server, "version", "0.35"), "version 0.32, not 0.35"),
        (lambda server, patch: patch.setenv("TENANT", "b"), "backend.headers.X-Tenant"),
    ],
)
def test_a_folder_is_not_resumed_after_a_change(scripted, tmp_path, monkeypatch, change, words):
    scripted.version = "0.32"
    monkeypatch.setenv("TENANT", "a")
    keys = *scripted.overrides, *FEW, "backend.headers.X-Tenant=${oc.env:TENANT}"
    in_process(tmp_path, *keys)
    (tmp_path / "experiment.json").write_text("{}")
    change(scripted, monkeypatch)
    for repeats in ("0", "range(2)"):
        with pytest.raises(llm_bench.UsageError, match=words):
            rerun(tmp_path, *keys, f"repeat={repeats}")
    assert len(scripted.peers) == 2


def test_a_new_key_or_another_place_does_not_keep_a_folder_from_resuming(scripted, tmp_path, monkeypatch):
    in_process(tmp_path, *scripted.overrides, *FEW, "backend.headers.Authorization=old-token")
    (tmp_path / "experiment.json").write_text("{}")
    for name in ("VLLM_API_KEY", "CUDA_VISIBLE_DEVICES", "TRITON_CACHE_DIR", "EDITOR"):
        monkeypatch.setenv(name, "7")
    assert rerun(tmp_path, *scripted.overrides, *FEW, "backend.headers.Authorization=new-token").ok
    assert len(scripted.peers) == 2


def test_by_default_other_circumstances_get_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = []
    for threads in "121":
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        results = llm_bench.run("own_backend", [*QUIET, "scenario.batch_size=1"], config_dir=ROOT / "examples")
        folders.append(results.output_dir)
    assert folders[0] == folders[2] != folders[1]
    assert "OMP_NUM_THREADS: 1 against 2" in llm_bench.compare(*folders[:2]).table["differences"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda info: info["hardware"].update(cpu_count=999),
        lambda info: info["environment"].update(OMP_NUM_THREADS="77"),
        lambda info: info["versions"].update(vllm_commit="abc"),
    ],
)
def test_unlike_launches_of_one_case_are_not_pooled_and_do_not_pass(tmp_path, template, change):
    mixed = planted(tmp_path / "mixed", template, {1: [1, 1, 1, 3, 3]})
    for repeat in (3, 4):
        edit_info(mixed / f"runs/1-r{repeat}", change)
    results = llm_bench.read(mixed)
    ttft = rows(results.summary, "ttft", "p50")
    assert ttft["runs"].tolist() == [3, 2] and ttft["value"].iloc[1] == pytest.approx(3 * ttft["value"].iloc[0])
    assert found(results, "circumstances_differ")["run_id"].tolist() == ["1-r3", "1-r4"]
    assert "1 (2)" in printed(results)
    assert llm_bench.compare(planted(tmp_path / "base", template, {1: [1, 1, 1]}), mixed).verdict == "inconclusive"


@pytest.mark.parametrize("other", [{"id": "other"}, {"root": "org/other"}])
def test_two_servers_with_different_models_get_no_verdict(scripted, tmp_path, other):
    scripted.model["root"] = "/models/served"
    for side in ("base", "new"):
        in_process(tmp_path / side, *scripted.overrides, *FEW)
        scripted.model |= other
    comparison = llm_bench.compare(tmp_path / "base", tmp_path / "new")
    assert comparison.table["reason"].str.contains("different models: .*served against .*other").all()


@pytest.mark.parametrize("owner, vllm", [("vllm", "0.35.1"), ("sglang", None)])
def test_a_servers_run_has_its_own_version_and_not_the_clients_machine(scripted, tmp_path, owner, vllm):
    scripted.model["owned_by"], scripted.version = owner, "0.35.1"
    (run,) = in_process(tmp_path, *scripted.overrides, *FEW).runs.itertuples()
    assert (run.vllm, run.torch, run.cpu, run.server_version) == (vllm, None, None, "0.35.1")
    assert machine.cpu_name() in run.client


def test_a_checkout_of_vllm_is_known_by_its_commit_and_its_changes(tmp_path):
    def git(*args):
        identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        command = need_program("git"), *identity, "-C", tmp_path, *args
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def commit():
        script = shutil.copy(machine.__file__, tmp_path / "machine.py")
        return subprocess.check_output([sys.executable, script], env=os.environ, text=True).split('"vllm_commit": ')[1]

    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text("")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    clean = commit()
    (tmp_path / "vllm/__init__.py").write_text("fast = True")
    edited = commit()
    (tmp_path / "vllm/tuned.json").write_text("{}")
    assert git("rev-parse", "HEAD") in clean and len({clean, edited, commit()}) == 3


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Overrides for a server whose command names a file of flags, and a log that it writes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flags.txt").write_text("--ttft-ms 1")
    (tmp_path / "server.log").touch()
    command = f"date +%N >> server.log; exec {sys.executable} {ROOT}/tests/paced_server.py --port {{port}}"
    return "backend=command", f"backend.command='{command} $(cat {tmp_path}/flags.txt)'", *FEW


@pytest.mark.parametrize("output_dir", [None, "out"])
def test_a_rerun_measures_again_only_after_a_change_and_otherwise_says_so(server, tmp_path, capsys, output_dir):
    assert rerun(output_dir, *server).ok and capsys.readouterr().out == ""
    rerun(output_dir, *server)
    assert capsys.readouterr().out.startswith("Nothing was measured now.")
    (tmp_path / "flags.txt").write_text("--ttft-ms 90")
    assert rows(rerun(output_dir, *server).summary, "ttft", "p50")["value"].item() > 0.09
    assert capsys.readouterr().out == "" and (tmp_path / "server.log").read_text().count("\n") == 2


def test_a_rewritten_program_is_measured_again_in_the_same_folder(tmp_path):
    program = tmp_path / "serve.sh"
    program.touch(0o755)
    for ttft_ms in (1, 90):
        program.write_text(f'#!/bin/sh\nexec {sys.executable} {ROOT}/tests/paced_server.py --ttft-ms {ttft_ms} "$@"')
        results = rerun(tmp_path / "out", "backend=command", f"backend.command='{program} --port {{port}}'", *FEW)
    assert results.ok and rows(results.summary, "ttft", "p50")["value"].item() > 0.09


@pytest.mark.parametrize("file", ["tokenizer.json", "chat_template.jinja", "tokenizer_config.json", None])
def test_a_local_models_tokenizer_and_env_set_are_inputs(model, tmp_path, file):
    folder = shutil.copytree(model, tmp_path / "model")
    before = spec_of(f"backend.model={folder}", "+hydra.job.env_set.A=1", "+hydra.job.env_set.MY_KEY=old")
    then = LaunchInputs(before.config).fingerprints()
    if file:
        (folder / file).write_text("edited")
    after = spec_of(
        f"backend.model={folder}", f"+hydra.job.env_set.A={1 if file else 2}", "+hydra.job.env_set.MY_KEY=new"
    )
    changed = [name for name, mark in LaunchInputs(after.config).fingerprints().items() if then[name] != mark]
    assert changed == ["input: backend.model" if file else "input: hydra.job.env_set"]
    assert before.run_id == after.run_id


def test_a_baseline_names_no_machine_and_no_path_and_gives_its_folders_comparison(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "tuned"))
    monkeypatch.setenv("VLLM_HOST_IP", "10.1.2.3")

    def on_a_named_machine(info):
        info["hardware"]["host"] = "gpu-box.example"
        info["engine_gpus"] = ["GPU-1234abcd"]
        info["absent_meters"]["gpu"] = f"gpu-box hides GPU-1234abcd: '{tmp_path}/a b/c' at http://10.1.2.3:80"

    for side in ("base", "new"):
        rerun(tmp_path / side, *server)
        edit_info(next(tmp_path.glob(f"{side}/runs/*")), on_a_named_machine)
        llm_bench.report(tmp_path / side)
    text = (tmp_path / "base/baseline.json").read_text()
    private = tmp_path.name, str(ROOT), sys.prefix, "gpu-box", "1234abcd", "10.1.2.3", "b/c"
    assert [word for word in private if word in text] == []
    of_folder, of_file = (llm_bench.compare(base, "new").table for base in ("base", "base/baseline.json"))
    assert of_file[["verdict", "differences"]].equals(of_folder[["verdict", "differences"]])
    monkeypatch.setenv("VLLM_TUNED_CONFIG_FOLDER", str(tmp_path / "other"))
    rerun(tmp_path / "third", *server)
    assert "VLLM_TUNED_CONFIG_FOLDER" in llm_bench.compare("base/baseline.json", "third").table["differences"][0]
