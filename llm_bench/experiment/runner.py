"""Runs the jobs of an experiment that are not complete, and builds its tables once at the end."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llm_bench.config.identity import digest
from llm_bench.errors import UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.progress import Progress
from llm_bench.experiment.sweep import Sweep
from llm_bench.launch.parent import Launch
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec

if TYPE_CHECKING:
    from llm_bench.analysis.tables import Results


def output_dir(sweep: Sweep) -> Path:
    """By default a name that only the same cases on the same versions get, so that the same command resumes."""
    if chosen := sweep.launches[0].config["output_dir"]:
        return Path(chosen).expanduser()
    cases = {job.variant_id: versions_in(job.config["backend"].get("python")) for job in sweep.launches}
    first = Path("results") / f"{sweep.name}-{digest(cases, 8)}"
    if all(job.backend_options.starts_engine for job in sweep.launches):
        return first
    # Nothing tells whether a server has changed since, so a finished experiment on one is measured again.
    names = (first.with_name(f"{first.name}-{number}") for number in itertools.count(1))
    return next(name for name in names if not all(folders.is_complete(name, job) for job in sweep.launches))


def _run_here(jobs: Sequence[LaunchSpec], folder: Path, progress: Progress) -> None:
    for job in jobs:
        progress.begin(f"{job.label} repeat={job.config['repeat']}")
        folders.set_aside(folder, job.run_id)
        try:
            info = Launch(job, folder / "runs" / job.run_id, progress).run()
        finally:
            progress.close()
        if len(jobs) > 1 or not info.get("usage"):
            progress.end(info)


def run_sweep(sweep: Sweep, quiet: bool = False) -> Results:
    """Raises UsageError, after writing the tables, if every job was refused for bad input."""
    folder = output_dir(sweep)
    with folders.claim(folder, sweep.launches) as waiting:
        progress = Progress(len(waiting), quiet)
        if done := len(sweep.launches) - len(waiting):
            progress.say(
                f"{done} of {len(sweep.launches)} run(s) are complete in {folder}, and are skipped. To "
                "measure afresh, set another output_dir."
            )
        try:
            if sweep.composer.launcher is None:
                _run_here(waiting, folder.absolute(), progress)
            elif waiting:
                from llm_bench.experiment.cluster import run_on_cluster

                run_on_cluster(sweep, waiting, folder.absolute(), progress)
        except KeyboardInterrupt:
            progress.say(f"Interrupted. The same command resumes, and `llm-bench report {folder}` reads what is done.")
            raise
        # Imported late: pandas and matplotlib would delay the first request.
        from llm_bench.reporting.page import report

        results = report(folder)
    infos = [results.infos.get(job.run_id, {}) for job in sweep.launches]
    if all(info.get("usage") for info in infos):
        raise UsageError(infos[0]["error"])
    return results
