"""The life cycle of a launch in its own process: check, load the engine, let the scenario measure, and sum up."""

from __future__ import annotations

import dataclasses
import tempfile
from contextlib import nullcontext
from pathlib import Path

from llm_bench.analysis.metrics.slo import Slo
from llm_bench.backends.base import EngineError
from llm_bench.backends.client_hooks import StartOver, hooks_of
from llm_bench.bench import Bench
from llm_bench.errors import BenchError, RunError, Unsupported, UsageError, describe
from llm_bench.host import process
from llm_bench.launch import error_passes
from llm_bench.launch.messages import Described, Started
from llm_bench.launch.supply import Supply
from llm_bench.load.background import Collector
from llm_bench.records import ROUTED_BY_WEIGHTS, Finding, Profile, TrialKind, Window
from llm_bench.records.findings import FORECAST, NO_WEIGHTS, ONLY_REASONING, SIMULATED, UNEVEN_EXPERTS
from llm_bench.records.phases import announce_phase
from llm_bench.scenarios.base import Scenario, batch_of
from llm_bench.scenarios.cache_room import checked_around_start
from llm_bench.workloads import fit
from llm_bench.workloads.file import File


class Session:
    def __init__(self, bench: Bench) -> None:
        self._bench, self._backend = bench, bench.backend
        self._workload = bench.workload  # as it was configured. The bench gets it fitted to the engine.
        self._backend.report = self._report

    def _report(self, finding: Finding) -> None:
        self._bench.finding(*finding)

    def run(self, scenario: Scenario) -> None:
        bench = self._bench
        bench.timeout_s = scenario.timeout_s
        self._report_weights()
        self._check(scenario)
        self.open()
        with tempfile.TemporaryDirectory() as folder, bench.cleanup:
            bench.scratch = Path(folder)
            bench.cleanup.callback(self._sum_up)
            trace = bench.files.folder / "profile"
            self._backend.needs = dataclasses.replace(
                scenario.prepare(bench),
                interleaved=bench.turns.interleaved,
                profile_dir=str(trace) if scenario.profile else None,
            )
            with checked_around_start(bench, list(scenario.cache_demands(bench))):
                scenario.before_start(bench)
                scenario.after_start(bench, self.start())
            has_passes = self._backend.forecast and self._backend.virtual and not bench.link.is_one_of_many
            with error_passes.beside(bench, lambda: scenario.measure(bench)) if has_passes else nullcontext():
                self._measure_until_accepted(scenario)
            if isinstance(bench.workload, File) and (unused := bench.workload.unmeasured(bench.measured)):
                self._report(unused)
            if scenario.profile:
                self._profile(scenario.profile_size, trace)
        scenario.judge(bench)

    def _report_weights(self) -> None:
        if forecast := self._backend.forecast:
            self._report(FORECAST(f"the figures are a forecast from the steps of {forecast.source}"))
        elif self._backend.simulated:
            self._report(SIMULATED("the device is simulated: the figures show the engine's own cost, and no model's"))
        elif self._bench.context.no_weights:
            detail = "the weights are random: load time and speculative acceptance are not a real model's"
            self._report(NO_WEIGHTS(detail, "warning" if self._backend.speculative else None))

    def _check(self, scenario: Scenario) -> None:
        for command in (*scenario.commands(), *([Profile] if scenario.profile else [])):
            if command not in self._backend.commands:
                raise Unsupported(self._backend.why_not(command))
        if self._backend.forecast and not scenario.can_be_forecast:
            raise Unsupported("this scenario must measure a real engine, so it takes no backend.step_model")
        slo = given if isinstance(given := getattr(scenario, "slo", None), Slo) else Slo()
        if self._workload.extras.embeds and scenario.needs_generation:
            raise UsageError("workload.task=embed needs scenario=batch, serve, capacity or job")
        if self._workload.extras.embeds and (slo.ttft or slo.tpot):
            raise UsageError("an embedding has no TTFT or TPOT. Set scenario.slo.e2e_latency instead.")
        for finding in slo.doubts():
            self._report(finding)

    def open(self) -> None:
        """Checks everything that can be checked before the engine loads."""
        bench, backend = self._bench, self._backend
        bench.files.saves_outputs = self._workload.extras.save_outputs
        announce_phase("fetching the model, and reading the workload")
        bench.model = backend.open_model()
        backend.plan_for(fit.traffic_of(self._workload, backend, bench.model))
        bench.supply = Supply(backend, self._workload, bench.model, bench.link, bench.context.repeat, self._report)
        self._fit()
        announce_phase("preparing")
        bench.turns.wait_to_load(backend)
        bench.supply.follow_backend()

    def _fit(self) -> None:
        bench = self._bench
        fitted = fit.fitted(self._workload, self._backend, bench.model, bench.context.no_weights, self._report)
        bench.workload = bench.supply.workload = fitted

    def start(self) -> Window:
        """Loads the engine. Only then may a server have said what it is, so the workload is fitted again."""
        bench, backend = self._bench, self._backend
        bench.loading()
        read_before = process.bytes_read_from_disk() if bench.has_real_start else None
        window = Window(bench.clock.now())
        try:
            bench.settings = dict(backend.start())
        except BenchError:
            raise
        except Exception as error:
            raise EngineError(f"the engine failed to start: {describe(error)}") from error
        window.end = bench.clock.now()
        Collector(backend).after_start()
        read_bytes = None if read_before is None else (process.bytes_read_from_disk() or 0) - read_before
        gpus = [str(uuid) for uuid in backend.gpus()]
        bench.link.send(Started(bench.settings, gpus, read_bytes, tuple(backend.worker_pids())))
        if bench.context.no_weights and bench.settings.get("expert_routing") == ROUTED_BY_WEIGHTS:
            detail = "this engine cannot route tokens evenly, and random weights reach fewer experts than trained ones"
            self._report(UNEVEN_EXPERTS(detail))
        bench.model.max_len = bench.settings.get("max_model_len") or bench.model.max_len
        self._fit()
        bench.supply.follow_backend()
        return window

    def _measure_until_accepted(self, scenario: Scenario) -> None:
        """A backend starts over only while it has an untried form of request, so this ends."""
        while True:
            try:
                return scenario.measure(self._bench)
            except StartOver:  # it comes before any trial with requests is stored
                if hooks_of(self._backend).start_over():
                    self._bench.supply.start_over()
                self._bench.forget_progress()
                self._bench.supply.follow_backend()

    def _profile(self, size: int, trace: Path) -> None:
        bench = self._bench
        shape = bench.workload.points()[0]
        bench.command(Profile(start=True))
        bench.trial(batch_of(bench, shape, size, "profile", warm=True), shape, TrialKind.PROFILE)
        bench.command(Profile(start=False))
        if not any(trace.rglob("*.json*")):
            raise RunError(f"the profiler ran, but wrote no trace to {trace}")

    def _sum_up(self) -> None:
        """What is known only once requests have been sent. It is stored even if the launch fails."""
        bench, workload = self._bench, self._bench.workload
        if settings := hooks_of(self._backend).conclude():
            bench.link.send(Described(settings=dict(settings)))
        bench.link.send(Described(skipped=workload.drawn.skipped if isinstance(workload, File) else {}))
        for finding in workload.skipped_rows() if isinstance(workload, File) else ():
            self._report(finding)
        if unanswered := len(workload.extras.unanswered):
            detail = (
                f"{unanswered:,} of the conversations' replies were all reasoning, which stands for the "
                "answer in the history. A longer output length leaves room for an answer."
            )
            self._report(ONLY_REASONING(detail))
