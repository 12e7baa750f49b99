"""Runs the launches of an experiment that are not complete, and builds its tables once at the end."""

from __future__ import annotations

import itertools
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from llm_bench.config.hydra_keys import environment_with
from llm_bench.errors import BenchError, UsageError
from llm_bench.experiment import folder as folders
from llm_bench.experiment.cluster import run_on_cluster
from llm_bench.experiment.folder import Changes
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.experiment.scheduler import Scheduler
from llm_bench.experiment.screen import write_or_discard
from llm_bench.experiment.sweep import Sweep
from llm_bench.host.machine import device_of_build
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records.words import counted
from llm_bench.reporting.numbers import show_time
from llm_bench.store.layout import is_tuning
from llm_bench.store.run_record import RunRecord

if TYPE_CHECKING:
    from llm_bench.analysis.results.results import Results
    from llm_bench.reporting.document import Document


def run_sweep(sweep: Sweep, quiet: bool = False, causes: bool = True) -> Results:
    """Raises UsageError, after writing the tables, if every launch was refused for bad input."""
    began = time.time()
    if sweep.composer.launcher is None:
        _refuse_cpu_build(sweep.launches)
    with environment_with(sweep.cases.variables):
        results = run_what_is_left(sweep, quiet, causes)
    raise_if_all_refused(results, sweep.launches)
    say_what_is_older(results.records.values(), began)
    return results


def _refuse_cpu_build(launches: Sequence[LaunchSpec]) -> None:
    """Otherwise each launch would fail by itself, and the cause would be told only after the last."""
    for launch in launches:
        keys = launch.config["backend"]
        if keys.get("device") != "cuda" or "engine_args" not in keys:
            continue
        if (version := versions_in(launch.python).get("vllm")) and device_of_build(version) == "cpu":
            raise UsageError(
                f"backend.device=cuda needs an NVIDIA GPU and the official vLLM, but vLLM {version} is a CPU build. "
                "See docs/install.md."
            )


def say_what_is_older(records: Iterable[RunRecord], began: float) -> None:
    """It belongs to the answer, so it goes to standard output, however quiet the command is."""
    times = [record.started_at for record in records]
    if older := [each for each in times if each < began]:
        last = show_time(max(older))
        text = f"Nothing was measured now. These are stored results, last measured at {last}."
        if len(older) < len(times):
            text = f"Not all was measured now: {len(older)} of {len(times)} launches are stored, the last from {last}."
        write_or_discard(sys.stdout, f"{text}\nTo measure afresh, set resume=false or another output_dir.\n\n")


def run_what_is_left(sweep: Sweep, quiet: bool, causes: bool = True) -> Results:
    changes = Changes(sweep.launches, on_cluster=sweep.composer.launcher is not None)
    folder = folders.choose(sweep.name, sweep.launches, changes)
    if is_tuning(folder) and sweep.launches[0].resume:
        raise UsageError(f"output_dir {folder} holds a search. Nothing was changed. Set another output_dir.")
    with folders.claim(folder, sweep.launches, changes) as left:
        progress = ProgressDisplay(len(left), quiet, causes)
        if skipped := len(sweep.launches) - len(left):
            progress.say(f"Skipping {skipped} of {counted(len(sweep.launches), 'launch')}, complete in {folder}.")
        if {launch.repeat for launch in sweep.launches} == {repeat := sweep.launches[0].repeat} and repeat > 1:
            progress.say(
                f"repeat={repeat} is one launch, with that number. For {repeat} launches, add -m and write "
                f"repeat='range({repeat})'."
            )
        try:
            if sweep.composer.launcher is None:
                scheduler = Scheduler(folder, progress)
                for _, specs in itertools.groupby(left, key=lambda spec: spec.repeat):
                    scheduler.run_repeat(list(specs))
            elif left:
                run_on_cluster(sweep, left, folder.absolute(), progress)
        except KeyboardInterrupt:
            again = "The same command resumes" if left[0].resume else "Without resume=false, the command resumes"
            report_interrupted(folder, progress)
            progress.say(f"{again}. It measures an interrupted launch again from its start.")
            raise
        # Imported late: pandas would delay the first request.
        from llm_bench.reporting.files import rebuild

        return rebuild(folder, percentiles=sweep.launches[0].config["percentiles"])


def report_interrupted(folder: Path, progress: ProgressDisplay, write: Callable[[], Document] | None = None) -> None:
    """`write` writes the files of a command that has its own, and returns what to print."""
    progress.say(f"Interrupted. Writing the tables, which `llm-bench report {folder}` can also do later.")
    from llm_bench.reporting.experiment import summary
    from llm_bench.reporting.files import rebuild
    from llm_bench.reporting.text import as_text

    try:
        progress.say(as_text(write() if write else summary(rebuild(folder))))
    except BenchError as error:
        progress.say(str(error))


def raise_if_all_refused(results: Results, launches: Sequence[LaunchSpec]) -> None:
    records = [results.records.get(launch.run_id) for launch in launches]
    refusals = [record.error for record in records if record and record.bad_input]
    if len(refusals) == len(records):
        raise UsageError(refusals[0])
