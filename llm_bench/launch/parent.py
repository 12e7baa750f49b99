"""The parent's side of one run: it samples the meters, keeps the log, holds the deadlines and writes run.json."""

from __future__ import annotations

import contextlib
import json
import os
import re
import selectors
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from llm_bench.config.meters import Meters
from llm_bench.config.secrets import Redactor
from llm_bench.errors import RunError, UsageError
from llm_bench.host import machine
from llm_bench.launch.spawn import child_process, versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.meters.sampler import Sampler
from llm_bench.records import Reading, now
from llm_bench.store.writer import COLUMNS, LOG, SCHEMA_VERSION, RunFiles, write_json

Progress = Callable[[str, dict[str, Any]], None]
_STOP_S = 8.0
_RAISED = re.compile(r"\b(\w*(?:Error|Exception): .+)")
_WRAPPERS = re.compile(r"EngineError|EngineDead|root cause|initialization failed|Cancelled|ConnectionError|BrokenPipe")


def _root_cause(log: Path) -> str:
    """The engine's own words. vLLM's front end says only that its core failed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - (1 << 18)))
        lines = file.read().decode(errors="replace").splitlines()
    for place in reversed(range(len(lines))):
        if (
            (found := _RAISED.search(lines[place]))
            and not _WRAPPERS.search(lines[place])
            and "WARNING" not in lines[place]
        ):
            more = re.search(r"Value error, .+", "\n".join(lines[place : place + 4]))  # pydantic's second line
            return (more[0] if more else found[1])[:600]
    return ""


class Launch:
    def __init__(self, job: LaunchSpec, folder: Path, progress: Progress) -> None:
        self.job, self.folder, self.progress = job, folder, progress
        self.redactor, self.meters = Redactor(job.config), Meters(**job.config["meters"])
        self.files = RunFiles(folder, now())
        self.info: dict[str, Any] = {
            "schema_version": SCHEMA_VERSION,
            "run_id": job.run_id,
            "case_id": job.case_id,
            "variant_id": job.variant_id,
            "label": job.label,
            "status": "running",
            "started_at": time.time(),
            "monotonic_origin_s": self.files.origin,
            "swept": job.swept,
            "case": job.identity.case,
            "weights": job.identity.weights,
            "config": job.public,
            "versions": versions_in(job.config["backend"].get("python")),
            "hardware": machine.hardware(),
        }
        self.log_name = (folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder) / LOG
        self.sampler: Sampler | None = None
        self.readings: list[Reading] = []
        self.ending: dict[str, Any] | None = None
        self.limits = dict(job.config["limits"])
        self.limits["stall_s"] = self.limits["stall_s"] or 2 * job.config["scenario"].get("timeout_s", 300) + 30
        self._allow("start_s")

    def _allow(self, limit: str) -> None:
        self.limit, self.deadline = limit, now() + self.limits[limit]

    def _save(self, **fields: Any) -> None:
        self.info |= self.redactor.tree(fields)
        write_json(self.folder / "run.json", self.info)

    def run(self) -> dict[str, Any]:
        """Returns what run.json holds. A failed run is a result; only a folder that cannot be written raises."""
        try:
            self.folder.mkdir(parents=True)
            self.files.create()
            self._save()
            try:
                with (
                    (self.folder / LOG).open("wb", buffering=0) as log,
                    child_process(self.job.config["backend"].get("python")) as (child, events),
                ):
                    self._watch(child, events, log)
            except KeyboardInterrupt:
                self._finish({"status": "interrupted", "error": "the command was interrupted"})
                raise
            self._finish(self.ending or {})
        except OSError as error:
            with contextlib.suppress(OSError):
                self._save(status="failed", error=f"cannot write the results: {error.strerror}", ended_at=time.time())
            raise RunError(
                f"cannot write to {error.filename or self.folder}: {error.strerror}. "
                "Finished trials are kept. Make room, and run the same command to resume."
            ) from None
        return self.info

    def give_up(self, cause: str) -> None:
        """Record a job that never ran."""
        self.folder.mkdir(parents=True)
        self.files.create()
        self._save(status="failed", error=cause[-1000:])

    def _finish(self, ending: dict[str, Any]) -> None:
        self.files.add_samples(self.readings)
        if ending["status"] == "failed":
            cause = _root_cause(self.folder / LOG) if ending.pop("engine", True) else ""
            error = ending["error"].rstrip(".") + (
                f". Its log says: {cause.rstrip('.')}" if cause and cause not in ending["error"] else ""
            )
            if re.search(r"out of memory|OutOfMemory|MemoryError|allocate memory", error):
                error += ". Lower the load, or the engine's gpu_memory_utilization, max_num_seqs or max_model_len"
            ending["error"] = f"{error}. Log: {self.log_name}"
        sizes = {name: (self.folder / name).stat().st_size for name in COLUMNS}
        self._save(**ending, ended_at=time.time(), sizes=sizes)

    def _watch(self, child: subprocess.Popen[bytes], events: IO[bytes], log: IO[bytes]) -> None:
        order = {"config": self.job.config, "folder": str(self.folder), "origin": self.files.origin}
        self._tell(child, order | {"import_paths": self.job.import_paths})
        partial = {events: b"", child.stdout: b""}
        due, exited = now(), False
        with selectors.DefaultSelector() as selector:
            for pipe in partial:
                selector.register(pipe, selectors.EVENT_READ)  # type: ignore[arg-type]
            while now() < self.deadline:
                ready = selector.select(0 if exited else max(0.0, due - now()))
                for key, _ in ready:
                    data, pipe = os.read(key.fd, 1 << 16), key.fileobj  # type: ignore[assignment]
                    if not data:
                        selector.unregister(key.fileobj)
                    # Whole lines only, so that no secret is cut in two.
                    text, _, partial[pipe] = (partial[pipe] + (data or b"\n")).rpartition(b"\n")
                    if text and pipe is events:
                        for line in text.split(b"\n"):
                            with contextlib.suppress(json.JSONDecodeError):  # the child died in mid-line
                                self._on_event(child, *json.loads(line))
                    elif text:
                        log.write(self.redactor.text(text.decode(errors="replace")).encode() + b"\n")
                if exited and not any(key.fileobj is events for key, _ in ready) and (not ready or now() > due + 1):
                    break
                if now() >= due and not exited:
                    due = max(due + self.meters.interval_s, now())
                    self._sample()
                exited = child.poll() is not None
        if self.ending is None:
            self.ending = {"status": "failed", "error": self._silence(child.poll()), "engine": child.poll() is not None}

    def _silence(self, status: int | None) -> str:
        if status is None:
            what = "start" if self.limit == "start_s" else "finish any request or command"
            return f"the engine hangs: it did not {what} within limits.{self.limit}={self.limits[self.limit]:g} s"
        if status < 0:
            return f"the run's process was killed by signal {-status}" + ", as when memory runs out" * (status == -9)
        return f"the run's process exited with status {status}"

    def _sample(self, last: bool = False) -> None:
        if self.sampler and self.ending is None:
            self.readings += self.sampler.sample(last)
            if self.readings and now() - self.readings[0].time > 1:
                readings, self.readings = self.readings, []
                self.files.add_samples(readings)

    @staticmethod
    def _tell(child: subprocess.Popen[bytes], message: dict[str, Any]) -> None:
        assert child.stdin
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(json.dumps(message).encode() + b"\n")

    def _on_event(self, child: subprocess.Popen[bytes], event: str, fields: dict[str, Any]) -> None:
        if self.ending is not None:
            return
        if event == "backend":
            self._open_meters(child, fields)
        elif event == "started" and self.sampler:
            self.sampler.narrow(fields["gpus"])
            self._save(settings=fields["settings"], engine_gpus=fields["gpus"], **self.sampler.describe())
            self._allow("stall_s")
        elif event == "describe":
            self._save(**fields)
        elif event == "end":
            self._sample(last=True)
            self.ending, self.deadline = fields, now() + _STOP_S
        elif event == "stage":
            self._allow("start_s" if fields["stage"] == "load" else "stall_s")
        else:
            self._allow(self.limit)
        self.progress(event, fields)

    def _open_meters(self, child: subprocess.Popen[bytes], traits: dict[str, Any]) -> None:
        self._save(**traits | {"versions": self.info["versions"] | traits["versions"]})
        try:
            self.sampler = Sampler(self.meters, child.pid, traits["local"], traits["simulated"])
        except UsageError as error:
            self.ending, self.deadline = (
                {"status": "failed", "error": str(error), "usage": True, "engine": False},
                now(),
            )
            return
        self._sample()
        window_s = self.meters.min_window_s if self.sampler.reads_energy else None
        self._tell(child, {"energy_window_s": window_s, "idle_s": self.meters.idle_s})
