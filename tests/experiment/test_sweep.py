"""Sweeps on real Hydra: one set of tables, failures as rows, resuming, and a folder that is never overwritten."""

import asyncio
import json
import os
import secrets
import subprocess
import sys
import sysconfig
import venv

import pandas as pd
import pytest

import llm_bench
from llm_bench import UsageError
from llm_bench.experiment import folder
from llm_bench.experiment.sweep import compose
from tests.helpers import QUIET, ROOT, cli, edit_info, need_module, need_program, own, rows, snapshot

SMALL = *QUIET, "scenario.batch_size=1", "scenario.iterations=2", "scenario.warmup=0", "workload.output_len=4"


def sweep(output_dir, *overrides):
    return llm_bench.run(
        "own_backend", [*SMALL, *overrides], config_dir=ROOT / "examples", output_dir=output_dir, quiet=True
    )


@pytest.mark.slow
def test_a_failed_job_is_a_row_the_rest_go_on_and_the_same_command_resumes(tmp_path):
    args = *own("tests.stand_ins.Troubled"), *SMALL, "-m", "backend.trouble=bad_load,none"
    first = cli(*args, cwd=tmp_path, env=os.environ | {"HF_TOKEN": "hf_0123456789"})
    (out,) = tmp_path.glob("results/own_backend-*")
    runs = pd.read_csv(out / "runs.csv")
    assert (first.returncode, runs["backend.trouble"].tolist(), runs["status"].tolist()) == (
        1,
        ["bad_load", "none"],
        ["failed", "ok"],
    )
    assert "no kernel image" in runs["error"][0] and (tmp_path / runs["error"][0].rpartition("Log: ")[2]).is_file()
    assert "engine's noise" not in first.stdout + first.stderr and "Traceback" not in first.stderr
    assert "the engine's noise, and <redacted>" in (out / "runs" / runs["run_id"][1] / "engine.log").read_text()
    complete = snapshot(out / "runs" / runs["run_id"][1])
    second = cli(*args, cwd=tmp_path, env=os.environ | {"STAND_IN_TROUBLE": "none"})
    assert second.returncode == 0 and "Skipping 1 of 2 launches" in second.stderr
    assert snapshot(out / "runs" / runs["run_id"][1]) == complete
    assert len(list(out.glob("attempts/*/engine.log"))) == 1


@pytest.mark.slow
def test_swept_keys_are_columns_and_repeats_can_be_added(tmp_path):
    sweep(tmp_path, "backend.step_ms=1,9")

    async def in_a_notebook():
        return sweep(tmp_path, "backend.step_ms=1,9", "repeat=range(2)")

    results = asyncio.run(in_a_notebook())
    assert rows(results.summary, "tpot", "p50")[["backend.step_ms", "runs"]].values.tolist() == [[1, 2], [9, 2]]
    assert results.runs["started"].is_monotonic_increasing
    next(tmp_path.glob("runs/*/chunks.csv.gz")).unlink()
    assert sweep(tmp_path, "backend.step_ms=1,9", "repeat=range(2)").ok  # a damaged run is measured again
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match="holds another experiment"):
        sweep(tmp_path, "backend.step_ms=1,5")
    assert snapshot(tmp_path) == before
    for run in tmp_path.glob("runs/*"):
        edit_info(run, lambda info: info["versions"].update(vllm="0.1"))
    with pytest.raises(UsageError, match=r"measured with vllm 0\.1"):
        sweep(tmp_path, "backend.step_ms=1,9")


def test_a_folder_that_cannot_be_ours_is_refused_before_anything_runs(tmp_path):
    (tmp_path / "summary.csv").write_text("mine")
    for output_dir, words in (
        (tmp_path, "already holds summary.csv"),
        (tmp_path / "summary.csv/below", "cannot write to output_dir"),
    ):
        with pytest.raises(UsageError, match=words):
            sweep(output_dir)
    assert snapshot(tmp_path) == {tmp_path / "summary.csv": b"mine"}
    with (
        folder.claim(tmp_path / "busy", compose("default", None, [], False).launches),
        pytest.raises(UsageError, match="another llm-bench command"),
    ):
        sweep(tmp_path / "busy")


@pytest.mark.slow
def test_a_bad_workload_file_is_exit_2_and_does_not_claim_the_folder(tmp_path):
    (tmp_path / "t.csv").write_text("input_len,output_len\nlots,1\n")
    args = *own(), *QUIET, "workload=file", "workload.path=t.csv", "scenario.batch_size=1", "output_dir=out"
    done = cli(*args, cwd=tmp_path)
    assert done.returncode == 2 and done.stderr.count("t.csv, line 2") == 1
    (tmp_path / "t.csv").write_text("input_len,output_len\n4,1\n")
    assert cli(*args, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_case_runs_in_another_environment(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "others.pth").write_text(sysconfig.get_path("purelib"))
    (site / "vllm-9.9.dist-info").mkdir()
    (site / "vllm-9.9.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.9\n")
    pythons = f"backend.python={sys.executable},{tmp_path}/env/bin/python"
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    assert cli(*own(), *SMALL, "-m", pythons, "output_dir=out", cwd=tmp_path, env=env).returncode == 0
    runs = pd.read_csv(tmp_path / "out/runs.csv", dtype=str)
    assert (runs["vllm"] == "9.9").tolist() == [False, True] and runs["case_id"].nunique() == 1


@pytest.mark.slow
@pytest.mark.extended
def test_submitit_gathers_results_and_flags_jobs_that_shared_the_machine(tmp_path):
    need_module("submitit")
    args = *own(), *SMALL, "-m", "hydra/launcher=submitit_local", "backend.step_ms=1,2", "output_dir=out"
    refused = cli(*args, "backend.api_key=abcdefgh", cwd=tmp_path)
    assert refused.returncode == 2 and b"abcdefgh" not in b"".join(snapshot(tmp_path).values())
    done = cli(*args, "scenario.duration_s=4", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = llm_bench.read(tmp_path / "out")
    assert results.runs["backend.step_ms"].tolist() == [1, 2]
    assert (results.checks["check"] == "shared_device").sum() == 2


@pytest.mark.slow
@pytest.mark.extended
def test_ray_spreads_jobs_over_two_nodes(tmp_path):
    """The second node has a folder of its own at the experiment's path, as a machine with no shared disk would."""
    need_module("ray")
    script = f"""
        {need_program("ip")} link set lo up
        node="{os.path.dirname(sys.executable)}/ray start --node-ip-address=127.0.0.1"
        node="$node --num-cpus=1 --object-store-memory=100000000"
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex(32)}
        mkdir out
        $node --head --port=6379 --include-dashboard=false --disable-usage-stats --temp-dir=/dev/shm/ray
        unshare --mount sh -c "mount -t tmpfs none out && $node --address=127.0.0.1:6379"
        "$@"
    """
    private = need_program("unshare"), "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    launcher = (
        "hydra/launcher=ray",
        "hydra.launcher.ray.init.address='127.0.0.1:6379'",
        "+hydra.launcher.ray.remote.num_cpus=1",
    )
    prefix = *private, "sh", "-ec", f"mount -t tmpfs none /dev/shm\n{script}", "sh"
    done = cli(
        *own(),
        *SMALL,
        "scenario.duration_s=4",
        "-m",
        *launcher,
        "backend.step_ms=1,2",
        "output_dir=out",
        prefix=prefix,
        cwd=tmp_path,
    )
    assert done.returncode == 0, done.stderr
    assert llm_bench.read(tmp_path / "out").runs["status"].tolist() == ["ok", "ok"]
    # The run from the second node was written elsewhere, and came back as an archive.
    places = [json.loads(path.read_text()).get("gathered", False) for path in tmp_path.glob("out/runs/*/run.json")]
    assert sorted(places) == [False, True]


@pytest.mark.slow
def test_the_workflow_example_is_valid():
    assert (
        subprocess.run([need_program("actionlint"), *ROOT.glob("examples/github-*.yml")], check=False).returncode == 0
    )
