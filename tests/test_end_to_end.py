"""The command on real vLLM: the main job from an installed wheel with no network, start-up, and a failed start."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import llm_bench
from tests import tiny_model
from tests.helpers import ROOT, cli, error_of, figure, need_module, need_program, raw, rows, small_vllm

UV = Path(sys.executable).with_name("uv")
CLEAN = {
    name: value
    for name, value in os.environ.items()
    if name not in ("PYTHONPATH", "HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS")
}


def installed(folder, source):
    """A new environment with the base package alone."""
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--python", folder, "--constraints", ROOT / "constraints/cpu.txt", source],
        check=True,
    )
    return folder / "bin/llm-bench"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--wheel", "--out-dir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.extended)])
def test_the_base_package_measures_a_server_outside_the_checkout(tmp_path, paced, wheel, source):
    command = installed(tmp_path / "env", wheel if source == "wheel" else f"llm-bench @ git+{ROOT.as_uri()}")
    assert not [*tmp_path.glob("env/lib/*/site-packages/torch"), *tmp_path.glob("env/lib/*/site-packages/vllm")]
    subprocess.run(
        [command, *paced().overrides, "scenario=serve", "scenario.num_requests=8", "output_dir=out"],
        cwd=tmp_path,
        env=CLEAN,
        check=True,
    )
    assert "8 requests were served in" in (tmp_path / "out/report.html").read_text()


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.extended
def test_quickstart_runs_from_a_wheel_with_only_loopback_and_tries_no_other_address(tmp_path, wheel):
    need_module("vllm")
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, tmp_path / "env"], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", tmp_path / "env", "--no-deps", wheel], check=True)
    (next(tmp_path.glob("env/lib/*/site-packages")) / "with_vllm.pth").write_text(sysconfig.get_path("purelib"))
    # The hub's cache, with a tiny model under the name that quickstart asks for.
    cached = tmp_path / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct"
    tiny_model.build(cached / "snapshots" / ("0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text("0" * 40)
    listing = {file.name: {"size": 1, "blob_id": "0"} for file in (cached / "snapshots").glob("*/*")}
    (cached / "trees").mkdir()
    (cached / "trees" / f"{'0' * 40}.json").write_text(json.dumps({"format_version": 1, "files": listing}))
    alone = (
        need_program("unshare"),
        "--map-root-user",
        "--net",
        "sh",
        "-ec",
        f'{need_program("ip")} link set lo up; exec "$@"',
        "sh",
    )
    traced = need_program("strace"), "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,bind", "-o", tmp_path / "calls"
    short = "repeat=0", "scenario.duration_s=0", "scenario.profile=true"
    command = tmp_path / "env/bin/llm-bench", "--config-name", "quickstart", "output_dir=out", *short
    done = subprocess.run(
        [*alone, *traced, *command],
        cwd=tmp_path,
        env=CLEAN | {"HF_HUB_CACHE": str(tmp_path / "hub")},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text()))
    assert addresses <= {"127.0.0.1", "::1"}
    assert done.stdout.startswith("Whether any case is faster or slower than offline is not known yet")
    table = [line.split()[0] for line in done.stdout.splitlines() if "tokens/s" in line]
    assert table[:3] == ["offline", "online", "server"]
    assert "What each mode itself adds" in done.stdout
    progress = [line for line in done.stderr.splitlines() if not re.search(r"so far|\d s left", line)]
    assert len(progress) == 3 + 3 * 2  # the start, the load and the end, and each mode at each batch size
    assert sum("batch_size=4" in line and "12 requests" in line for line in progress) == 3
    results = llm_bench.read(tmp_path / "out")
    assert rows(results.summary, "output_tokens", batch_size=4)[["mode", "value"]].values.tolist() == [
        [mode, 3 * 4 * 16] for mode in ("offline", "online", "server")
    ]
    assert not {"settings_differ", "wrong_length", "unplanned_cache_hits", "not_interleaved", "shared_device"} & set(
        results.checks["check"]
    )
    assert raw(results, "trials.csv")["kind"].iloc[-1] == "profile" and "profile" not in set(results.metrics["kind"])
    assert len({path.parent for path in tmp_path.glob("out/runs/*/profile/*.json*")}) == 3


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.extended
def test_the_startup_example(model, tmp_path):
    need_module("vllm")
    inline = "backend.serving_mode=offline", "backend.core=inline"
    assert (
        cli(
            "-cd", ROOT / "examples", "-cn", "startup", *small_vllm(model), *inline, f"output_dir={tmp_path}"
        ).returncode
        == 0
    )
    results = llm_bench.read(tmp_path)
    for start in ("cold", "warm"):
        phases = (
            results.summary.query("metric == 'startup_time' and start == @start")
            .dropna(subset="phase")
            .set_index("phase")["value"]
        )
        assert {"import", "weights", "kv_profile", "compile_warmup", "first_token"} <= set(phases.index)
        assert phases.min() >= 0 and phases["import"] > 1 and phases["other"] < phases.sum() / 3
        assert phases.sum() == pytest.approx(figure(results, "startup_time", start=start))
        assert [figure(results, name, start=start) for name in ("max_sequence_len", "healthy")] == [1024, 1]


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.extended
def test_an_engine_that_fails_to_start_gives_its_own_cause(model, tmp_path):
    need_module("vllm")
    broken = shutil.copytree(model, tmp_path / "model")
    (broken / "config.json").write_text(json.dumps(tiny_model.CONFIG | {"hidden_act": "nonesuch"}))
    done = cli(*small_vllm(broken), f"output_dir={tmp_path}/out")
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "nonesuch" in error_of(llm_bench.read(tmp_path / "out"))
