"""Runs launches on this machine: one after the other, or with the cases of a repeat taking turns."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from llm_bench.experiment.folder import set_aside
from llm_bench.experiment.freshness import freshness_of
from llm_bench.experiment.interleaving import Allowance, CannotInterleave, InterleavedRepeat, RoundTimer
from llm_bench.experiment.progress import ProgressDisplay
from llm_bench.launch.messages import Freshness
from llm_bench.launch.parent import Launch
from llm_bench.launch.spawn import WarmSpawner
from llm_bench.launch.spec import LaunchSpec
from llm_bench.records import Finding
from llm_bench.records.findings import NOT_INTERLEAVED
from llm_bench.store.layout import run_folder


def not_interleaved(reason: str) -> Finding:
    detail = f"whole launches alternate, and the cases do not take turns, because {reason}"
    return NOT_INTERLEAVED(detail)


class Scheduler:
    def __init__(self, folder: Path, progress: ProgressDisplay) -> None:
        self._folder, self._progress = folder.absolute(), progress
        self._obstacle: Finding | None = None  # once found, it holds for every later repeat

    def run_repeat(self, specs: Sequence[LaunchSpec], allowance: Allowance | None = None) -> RoundTimer | None:
        """Returns how long the rounds took, if the launches took turns."""
        for spec in specs:
            set_aside(self._folder, spec.run_id)
        if len(specs) > 1 and specs[0].interleave and not self._obstacle:
            try:
                return self._run_together(specs, allowance or Allowance())
            except CannotInterleave as reason:
                self._obstacle = not_interleaved(str(reason))
                self._progress.take_back(len(specs), self._obstacle.detail)
        for spec, freshness in zip(specs, freshness_of(specs), strict=True):
            self._run_alone(spec, freshness)
        return None

    def run_forecasts(self, specs: Sequence[LaunchSpec], spawner: WarmSpawner) -> None:
        """Each takes about a second, so none is announced."""
        for spec in specs:
            set_aside(self._folder, spec.run_id)
            launch = Launch(spec, run_folder(self._folder, spec.run_id), spawn=spawner)
            launch.run()
            if not launch.has_ended_itself:
                spawner.close()

    def _run_together(self, specs: Sequence[LaunchSpec], allowance: Allowance) -> RoundTimer:
        self._progress.begin(specs)
        repeat = InterleavedRepeat(specs, self._folder, self._progress, allowance)
        try:
            repeat.run()
        finally:
            self._progress.clear_status()
        self._progress.end([launch.record for launch in repeat.launches])
        return repeat.timer

    def _run_alone(self, spec: LaunchSpec, freshness: Freshness) -> None:
        self._progress.begin([spec])
        findings = [self._obstacle] if self._obstacle else []
        home = run_folder(self._folder, spec.run_id)
        launch = Launch(spec, home, self._progress.follow(), freshness=freshness, findings=findings)
        try:
            launch.run()
        finally:
            self._progress.clear_status()
        self._progress.end([launch.record])
