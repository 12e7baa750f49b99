"""Runs jobs through a Hydra launcher, such as Ray's or submitit's, and gathers their results in one folder."""

from __future__ import annotations

import functools
import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig

from llm_bench.config.hydra_api import resolved_keys
from llm_bench.config.secrets import Redactor, is_secret
from llm_bench.errors import UsageError, describe
from llm_bench.experiment import folder as folders
from llm_bench.experiment.progress import Progress
from llm_bench.experiment.sweep import Sweep
from llm_bench.launch.parent import Launch
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store.writer import LOG


def _run_job(folder: Path, experiment: str, swept: Sequence[str], paths: Sequence[str], config: DictConfig) -> bytes:
    """On a worker. Where it cannot see the experiment's folder, the run comes back as a zip."""
    if os.path.isdir(paths[0]):
        os.chdir(paths[0])
    job = LaunchSpec.of(resolved_keys(config), swept, paths)
    if folders.read_json(folder / folders.MANIFEST).get("id") == experiment:
        folders.set_aside(folder, job.run_id)  # a requeued job finds its own earlier attempt
        Launch(job, folder / "runs" / job.run_id, lambda *_: None).run()
        return b""
    with tempfile.TemporaryDirectory() as scratch:
        launch = Launch(job, Path(scratch, "runs", job.run_id), lambda *_: None)
        launch.info["gathered"], launch.log_name = True, folder / "runs" / job.run_id / LOG
        launch.run()
        return Path(shutil.make_archive(f"{scratch}/run", "zip", scratch, "runs")).read_bytes()


def _refuse_written_secrets(sweep: Sweep) -> None:
    """Launchers pickle the config and log the overrides, so a secret may travel only as a variable's name."""
    written = sweep.composer.written_keys()
    for line in (line for lines in sweep.overrides.values() for line in lines):
        written[line.partition("=")[0].lstrip("+")] = line.partition("=")[2]
    for key, value in written.items():
        in_url = isinstance(value, str) and "://" in value and Redactor({key: value}).text(value) != value
        if not key.startswith("hydra.") and (is_secret(key, value) or in_url) and "${" not in str(value):
            raise UsageError(f"a cluster launcher would store {key} in its files. Write its value as ${{oc.env:NAME}}.")


def run_on_cluster(sweep: Sweep, jobs: Sequence[LaunchSpec], folder: Path, progress: Progress) -> None:
    _refuse_written_secrets(sweep)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    first = jobs[0]
    experiment = folders.read_json(folder / folders.MANIFEST)["id"]
    task = functools.partial(_run_job, folder, experiment, first.swept, first.import_paths)
    for job in jobs:
        folders.set_aside(folder, job.run_id)
    progress.say(f"Sending {len(jobs)} job(s) to {sweep.composer.launcher}")
    causes: dict[str, str] = {}
    try:
        outcomes = sweep.composer.launch(task, [sweep.overrides[job.run_id] for job in jobs], folder / "launcher")
        for job, outcome in zip(jobs, outcomes, strict=True):
            if isinstance(outcome, Exception):
                causes[job.run_id] = describe(outcome)
            elif outcome:
                zipfile.ZipFile(io.BytesIO(outcome)).extractall(folder)
    except Exception as error:  # a launcher gives up on all jobs when it loses one
        causes = {job.run_id: f"the launcher failed: {describe(error)}" for job in jobs}
    for job in jobs:
        if not (folder / "runs" / job.run_id).exists():
            Launch(job, folder / "runs" / job.run_id, progress).give_up(
                causes.get(job.run_id, "its results did not arrive")
            )
