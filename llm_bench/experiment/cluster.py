"""Runs launches through a Hydra launcher, such as Ray's or submitit's, and gathers their results in one folder."""

from __future__ import annotations

import io
import os
import secrets
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from llm_bench.config.choices import Mix
from llm_bench.config.hydra_api import resolved_keys, written_keys
from llm_bench.config.overrides import has_written_secret, key_of, value_of
from llm_bench.errors import UsageError, describe
from llm_bench.experiment.folder import set_aside
from llm_bench.experiment.freshness import freshness_of
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.scheduler import not_interleaved
from llm_bench.experiment.sweep import Sweep
from llm_bench.launch.messages import Freshness
from llm_bench.launch.parent import Launch
from llm_bench.launch.recorder import Recorder
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records.words import counted
from llm_bench.store.layout import run_folder
from llm_bench.store.manifest import read_manifest

_ON_CLUSTER = not_interleaved("a cluster's launcher runs each launch as a job of its own")


@dataclass(frozen=True)
class _WorkerTask:
    """What the launcher pickles, and calls on a worker with each launch's config."""

    folder: Path
    experiment_id: str
    swept: tuple[str, ...]
    import_paths: tuple[str, ...]  # the first is the command's working folder
    command: str | None
    mix: Mix
    freshness: dict[str, Freshness]  # by run id

    def __call__(self, config: DictConfig) -> bytes:
        """Where the worker cannot see the experiment's folder, the launch comes back as a zip."""
        if os.path.isdir(self.import_paths[0]):
            os.chdir(self.import_paths[0])
        keys = self.mix.own_part(resolved_keys(config))
        spec = replace(LaunchSpec.of(keys, self.swept, self.import_paths), command=self.command)
        home = run_folder(self.folder, spec.run_id)
        findings = [_ON_CLUSTER] if spec.interleave else []
        freshness = self.freshness.get(spec.run_id)
        if freshness and home.exists():  # a requeued job finds its own earlier attempt, whose prompts were sent
            freshness = Freshness(secrets.randbits(32), freshness.by_prompts)
        manifest = read_manifest(self.folder)
        if manifest and manifest.id == self.experiment_id:
            set_aside(self.folder, spec.run_id)
            Launch(spec, home, freshness=freshness, findings=findings).run()
            return b""
        with tempfile.TemporaryDirectory() as scratch:
            away = run_folder(Path(scratch), spec.run_id)
            Launch(spec, away, final_folder=home, freshness=freshness, findings=findings).run()
            return Path(shutil.make_archive(f"{scratch}/run", "zip", scratch, "runs")).read_bytes()


def _refuse_written_secrets(sweep: Sweep) -> None:
    """Launchers pickle the config and log the overrides, so a secret may travel only as a variable's name."""
    written = written_keys(sweep.composer.master)
    for lines in sweep.overrides.values():
        written |= {key_of(line): value_of(line) for line in lines}
    written["hydra.job.env_set"] = OmegaConf.to_container(sweep.composer.master.hydra.job.env_set)
    for key, value in written.items():
        if has_written_secret(key, value):
            raise UsageError(f"a cluster launcher would store {key} in its files. Write its value as ${{oc.env:NAME}}.")


def _launch_all(
    sweep: Sweep, launches: Sequence[LaunchSpec], folder: Path, freshness: dict[str, Freshness]
) -> dict[str, str]:
    """Returns, by run id, why the launcher has no result for a launch."""
    manifest = read_manifest(folder)
    assert manifest, "the folder has been claimed"
    first = launches[0]
    task = _WorkerTask(folder, manifest.id, first.swept, first.import_paths, first.command, sweep.cases.mix, freshness)
    overrides = [sweep.overrides[launch.run_id] for launch in launches]
    causes = {}
    try:
        outcomes = sweep.composer.launch(task, overrides, folder / "launcher", manifest.runs.index(first.run_id))
        for launch, outcome in zip(launches, outcomes, strict=True):
            if isinstance(outcome, Exception):
                causes[launch.run_id] = describe(outcome)
            elif outcome:
                zipfile.ZipFile(io.BytesIO(outcome)).extractall(folder)
    except Exception as error:  # a launcher gives up on all jobs when it loses one
        return {launch.run_id: f"the launcher failed: {describe(error)}" for launch in launches}
    return causes


def run_on_cluster(sweep: Sweep, launches: Sequence[LaunchSpec], folder: Path, progress: ProgressDisplay) -> None:
    _refuse_written_secrets(sweep)
    if launches[0].interleave:
        progress.say(f"warning: {_ON_CLUSTER.detail}")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    for launch in launches:
        set_aside(folder, launch.run_id)
    freshness: dict[str, Freshness] = {}
    for repeat in {launch.repeat for launch in launches}:
        together = [launch for launch in launches if launch.repeat == repeat]
        freshness |= zip((launch.run_id for launch in together), freshness_of(together), strict=True)
    causes: dict[str, str] = {}
    size = sweep.batch_size or len(launches)
    for batch in (launches[start : start + size] for start in range(0, len(launches), size)):
        progress.say(f"Sending {counted(len(batch), 'job')} to {sweep.composer.launcher}")
        causes |= _launch_all(sweep, batch, folder, freshness)
    for launch in launches:
        if not (home := run_folder(folder, launch.run_id)).exists():
            recorder = Recorder(launch, home)
            recorder.create()
            recorder.failed_outside(causes.get(launch.run_id, "its results did not arrive"))
