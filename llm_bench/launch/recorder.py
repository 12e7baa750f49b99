"""What the parent writes into a launch's folder: run.json, and the meters' readings."""

from __future__ import annotations

import time
from collections.abc import Iterable
from pathlib import Path

from llm_bench.config.inputs import LaunchInputs
from llm_bench.config.secrets import Redactor, fingerprints
from llm_bench.host import machine
from llm_bench.host.machine import engine_variables
from llm_bench.launch import diagnosis
from llm_bench.launch.messages import BackendMade, Described, Ended, Started
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.meters.sampler import Sampler
from llm_bench.records import Finding, Reading, now
from llm_bench.store.layout import LOG
from llm_bench.store.run_record import Hardware, MeteredGpu, RunRecord, RunStatus
from llm_bench.store.writer import RunFiles

_FLUSH_S = 1.0
_MOST_ERROR_CHARACTERS = 1000


class Recorder:
    """`final_folder` is where the files will be moved to, if they are written somewhere else first."""

    def __init__(self, spec: LaunchSpec, folder: Path, final_folder: Path | None = None) -> None:
        self.folder = folder
        self.redactor = Redactor(spec.config)
        self._inputs, self._fingerprints = LaunchInputs(spec.config), fingerprints(spec.config)
        self.files = RunFiles(folder, origin=now())
        self.record = RunRecord(
            run_id=spec.run_id,
            case_id=spec.case_id,
            variant_id=spec.variant_id,
            label=spec.label,
            status=RunStatus.RUNNING,
            started_at=time.time(),
            monotonic_origin_s=self.files.origin,
            swept=list(spec.swept),
            case=spec.public_case,
            weights=spec.identity.weights,
            config=spec.public,
            versions=versions_in(spec.python),
            hardware=Hardware(**machine.hardware()),
            environment=self.redactor.variables(engine_variables()),
            fingerprints=self._fingerprints,
            gathered=final_folder is not None,
            command=spec.command,
        )
        if final_folder is not None:
            self._log_name = final_folder / LOG
        else:
            self._log_name = (folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder) / LOG
        self._readings: list[Reading] = []
        self._log_start = 0  # what an engine logged during a start that succeeded is not why it fails later

    def create(self, findings: Iterable[Finding] = ()) -> None:
        self.folder.mkdir(parents=True)
        self.files.create()
        for finding in findings:
            self.files.add_finding(None, *finding)
        self._save()

    def _save(self) -> None:
        self.record.write(self.folder)

    def backend_made(self, made: BackendMade) -> None:
        record = self.record
        record.local = made.local
        record.simulated = made.simulated
        record.forecast = made.forecast
        record.blocking = made.blocking
        record.resets_cache = made.resets_cache
        record.client_apart = made.client_apart
        record.no_weights = made.no_weights
        record.versions = record.versions | made.versions
        record.hardware.gpu_models = machine.gpu_models() if made.local else None
        record.scenario_metrics = made.scenario_metrics
        self._save()

    def described(self, described: Described) -> None:
        if described.seed is not None:
            self.record.seed = described.seed
        if described.skipped is not None:
            self.record.skipped = described.skipped
        self.record.adapters.update(described.adapters)
        if described.settings and self.record.settings is not None:
            self.record.settings |= self.redactor.tree(described.settings, ".settings")
        self._save()

    def started(self, started: Started, sampler: Sampler) -> None:
        record = self.record
        record.settings = self.redactor.tree(started.settings, ".settings")
        self._log_start = (self.folder / LOG).stat().st_size
        record.load_read_bytes = started.read_bytes
        record.engine_gpus = started.gpus
        record.gpus = [MeteredGpu(card.index, card.uuid, card.name, *card.limits()) for card in sampler.gpus]
        record.gpu_driver = sampler.gpu_driver
        record.absent_meters = {meter: self.redactor.text(why) for meter, why in sampler.absent.items()}
        record.grid_intensity = sampler.options.intensity()
        self._save()

    def add_readings(self, readings: list[Reading]) -> None:
        """They are written about once a second, which costs less than a write for each round."""
        self._readings += readings
        if self._readings and now() - self._readings[0].time > _FLUSH_S:
            self._flush()

    def _flush(self) -> None:
        readings, self._readings = self._readings, []
        self.files.add_samples(readings)

    def ended(self, ending: Ended, advice: str = "") -> None:
        """Called once the child is gone, so the log and the raw files are whole."""
        self._flush()
        error = ending.error
        if ending.status == RunStatus.FAILED:
            logged = diagnosis.cause_in_log(self.folder / LOG, self._log_start) if ending.engine_failed else ""
            error = diagnosis.explained(error or "", logged, self._log_name, advice)
        record = self.record
        record.status = ending.status
        record.error = error and self.redactor.text(error)
        record.bad_input = ending.bad_input
        record.fingerprints = self._fingerprints | self._inputs.fingerprints()
        record.trials = ending.trials
        record.ended_at = time.time()
        record.sizes = self.files.sizes()
        self._save()

    def failed_outside(self, cause: str) -> None:
        """Record a failure that is not the child's, such as a full disk or a cluster that lost the launch."""
        self.record.status = RunStatus.FAILED
        self.record.error = self.redactor.text(cause)[-_MOST_ERROR_CHARACTERS:]
        self._save()
