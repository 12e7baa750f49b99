"""Runs the launches of an experiment that are not complete, and builds its tables once at the end."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llm_bench.errors import UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.cluster import run_on_cluster
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.sweep import Sweep
from llm_bench.launch.parent import Launch
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store.layout import run_folder

if TYPE_CHECKING:
    from llm_bench.analysis.tables import Results


def _run_here(launches: Sequence[LaunchSpec], folder: Path, progress: ProgressDisplay) -> None:
    for spec in launches:
        progress.begin(f"{spec.label} repeat={spec.repeat}")
        folders.set_aside(folder, spec.run_id)
        try:
            record = Launch(spec, run_folder(folder, spec.run_id), progress.on_message).run()
        finally:
            progress.close_bar()
        if len(launches) > 1 or not record.bad_input:  # a lone launch's bad input becomes the command's own error
            progress.end(record)


def run_sweep(sweep: Sweep, quiet: bool = False) -> Results:
    """Raises UsageError, after writing the tables, if every launch was refused for bad input."""
    folder = folders.choose(sweep.name, sweep.launches)
    with folders.claim(folder, sweep.launches) as left:
        progress = ProgressDisplay(len(left), quiet)
        if complete := len(sweep.launches) - len(left):
            progress.say(
                f"{complete} of {len(sweep.launches)} run(s) are complete in {folder}, and are skipped. "
                "To measure afresh, set another output_dir."
            )
        try:
            if sweep.composer.launcher is None:
                _run_here(left, folder.absolute(), progress)
            elif left:
                run_on_cluster(sweep, left, folder.absolute(), progress)
        except KeyboardInterrupt:
            progress.say(f"Interrupted. The same command resumes, and `llm-bench report {folder}` reads what is done.")
            raise
        # Imported late: pandas and matplotlib would delay the first request.
        from llm_bench.reporting.files import report

        results = report(folder)
    records = [results.records.get(launch.run_id) for launch in sweep.launches]
    refusals = [record.error for record in records if record and record.bad_input]
    if len(refusals) == len(records):
        raise UsageError(refusals[0])
    return results
