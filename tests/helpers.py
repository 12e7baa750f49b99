"""Ways to run the product, and to read what it wrote."""

import contextlib
import copy
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import llm_bench
from llm_bench.experiment.sweep import compose
from llm_bench.launch.child import obey
from llm_bench.launch.link import PipeLink
from llm_bench.launch.parent import Launch
from llm_bench.launch.spawn import Child
from llm_bench.launch.spec import LaunchSpec
from llm_bench.reporting.text import as_text
from llm_bench.workflows.report import summary

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
COMMAND = [sys.executable, "-m", "llm_bench"]
BREAKDOWNS = ("device", "replica", "adapter", "phase")
QUIET = ("meters.energy=false", "meters.memory=false")


def need(what, present):
    """Skips on a developer's machine. In CI a missing tool is a failure."""
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{what} is missing")


def need_module(name):
    need(name, importlib.util.find_spec(name))


def need_program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:{ROOT / '.tools/bin'}:{ROOT / '.tools/llama/bin'}:/usr/sbin")
    need(name, found)
    return found


def cli(*args, prefix=(), timeout=600, **options):
    return subprocess.run(
        [*prefix, *COMMAND, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options
    )


def own(target="steady_backend.SteadyBackend"):
    """Arguments for a run on a backend that needs no engine."""
    return "--config-dir", ROOT / "examples", "--config-name", "own_backend", f"backend._target_={target}"


def small_vllm(model):
    """Overrides for a real engine that starts as fast as it can."""
    engine = "{dtype:float32,enforce_eager:true,max_model_len:1024,kv_cache_memory_bytes:67108864}"
    return f"backend.model={model}", "backend.no_weights=true", f"backend.engine_args={engine}"


class ChildHere:
    """The child's real code over real pipes, but in this process, so that tests can share an engine or a clock."""

    def __init__(self):
        self._from_parent, orders = pipe()
        messages, self._to_parent = pipe()
        output, self._output = pipe()
        self._status = None
        self._child = Child(os.getpid(), lambda: self._status, orders, messages, output)

    @contextlib.contextmanager
    def spawn(self, python):
        with self._child.orders, self._child.messages, self._child.output:
            yield self._child

    def obey(self, backend=None):
        """A given backend is left running."""
        with self._from_parent, self._to_parent, self._output:
            try:
                link = PipeLink(self._from_parent, self._to_parent)
                if backend is None:
                    obey(link)
                else:
                    obey(link, lambda node: backend, stops_engine=False)
            finally:
                self._status = 0


def pipe():
    reader, writer = os.pipe()
    return os.fdopen(reader, "rb"), os.fdopen(writer, "wb", buffering=0)


def spec_of(*overrides, config=None):
    name, folder = (config.stem, config.parent) if config else ("default", None)
    (spec,) = compose(name, folder, [*QUIET, *map(str, overrides)], False).launches
    return spec


def in_process(folder, *overrides, backend=None, config=None, swept=()):
    """One launch with no meters and no report. Its parent is a thread, and its child is the caller."""
    spec = spec_of(*overrides, *(["backend.no_weights=true"] if backend else []), config=config)
    spec = LaunchSpec.of(spec.config, tuple(swept), spec.import_paths) if swept else spec
    child = ChildHere()
    with ThreadPoolExecutor(1) as thread:
        parent = thread.submit(Launch(spec, folder / "runs" / spec.run_id, spawn=child.spawn).run)
        child.obey(backend)
        parent.result()
    return llm_bench.read(folder)


def launch_here(monkeypatch, backend_for):
    """A command's launches that do not take turns run in this process, each on the backend that its spec is given."""

    class Here(Launch):
        def __init__(self, spec, *more, **keys):
            self.here, self.made = ChildHere(), backend_for(spec)
            super().__init__(spec, *more, **keys, spawn=self.here.spawn)

        def run(self):
            with ThreadPoolExecutor(1) as thread:
                parent = thread.submit(super().run)
                self.here.obey(self.made)
                parent.result()

    monkeypatch.setattr("llm_bench.experiment.scheduler.Launch", Here)


def file_of(folder, *records):
    """Overrides for a workload of these records."""
    folder.mkdir(exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return "workload=file", f"workload.path={folder / 'rows.jsonl'}"


def saved_outputs(results, run=0):
    path = results.output_dir / "runs" / results.runs["run_id"][run] / "outputs.jsonl"
    return sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda line: line["request"])


def rows(table, metric, stat=None, **labels):
    """Rows of one metric. A breakdown that is not named must be empty."""
    mask = table["metric"] == metric
    for name, value in (dict.fromkeys(BREAKDOWNS) | labels | ({"stat": stat} if stat else {})).items():
        mask &= table[name].isna() if value is None else (table[name] == value).fillna(False)
    return table[mask]


def figure(results, metric, stat=None, **labels):
    (value,) = rows(results.summary, metric, stat, **labels)["value"]
    return value


def raw(results, name, run=0):
    return pd.read_csv(results.output_dir / "runs" / results.runs["run_id"][run] / name)


def measured_requests(results, run=0):
    requests, trials = raw(results, "requests.csv", run), raw(results, "trials.csv", run)
    return requests[requests["trial"].isin(trials["trial"][trials["kind"] == "measure"]) & (requests["lead"] == 0)]


def found(results, check):
    return results.checks[results.checks["check"] == check]


def printed(results):
    return as_text(summary(results))


def said(results):
    """What the command prints, on one line."""
    return " ".join(printed(results).split())


def error_of(results):
    (error,) = results.runs["error"]
    return error


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.05)
    return result


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Paced:
    """tests/paced_server.py or tests/quirky_server.py, running."""

    def __init__(self, log, *flags, script="paced_server.py"):
        self._log = log
        command = [sys.executable, str(ROOT / "tests" / script), *(["--log", log] if log else []), *flags]
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().strip()
        self.overrides = "backend=openai", f"backend.base_url={self.url}"

    def log(self):
        table = pd.DataFrame([json.loads(line) for line in self._log.read_text().splitlines()])
        if "id" in table:
            table["request"] = table["id"].str.rpartition("-")[2].astype(int)
        return table

    def stop(self):
        self.process.kill()
        self.process.communicate()


def planted(folder, template, values, *, scale_key="backend.step_ms"):
    """An experiment whose launches are copies of one stored run, stretched in time.

    `values` maps each value of the swept key to the stretch of each launch.
    """
    source = next(template.glob("runs/*"))
    info = json.loads((source / "run.json").read_text())
    for value, stretches in values.items():
        for repeat, stretch in enumerate(stretches):
            target = folder / "runs" / f"{value}-r{repeat}"
            shutil.copytree(source, target)
            for name in ("trials.csv", "requests.csv", "chunks.csv.gz"):
                table = pd.read_csv(target / name)
                times = [column for column in table if column.endswith(("_s", "_us"))]
                table[times] *= stretch
                table.to_csv(target / name, index=False)
            mine = copy.deepcopy(info) | {"variant_id": str(value), "label": str(value), "ended_at": None}
            mine["config"]["repeat"] = repeat
            if len(values) > 1:
                mine["swept"], mine["config"]["backend"][scale_key.partition(".")[2]] = [scale_key], value
            (target / "run.json").write_text(json.dumps(mine))
    return folder


def edit_info(run_folder, change):
    info = json.loads((run_folder / "run.json").read_text())
    change(info)
    (run_folder / "run.json").write_text(json.dumps(info))
