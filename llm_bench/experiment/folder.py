"""An experiment's folder: naming it, claiming it, telling what is left to run, and never overwriting a result."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llm_bench.analysis.setup import Circumstances, SetupChange, input_change, inputs_of, shown
from llm_bench.config.identity import digest
from llm_bench.config.inputs import LaunchInputs
from llm_bench.config.secrets import Redactor, fingerprints, is_same
from llm_bench.errors import UsageError
from llm_bench.host import machine
from llm_bench.host.machine import engine_variables
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store.layout import BASELINE, MANIFEST, OF_A_SEARCH, is_tuning, run_folder, stored_run_ids
from llm_bench.store.manifest import GateRecord, Manifest, read_manifest
from llm_bench.store.run_record import Damaged, Hardware, RunRecord, read_record

_OUR_NAMES = ("runs", "wide.csv", "summary.csv", "metrics.csv", "runs.csv", "checks.csv", "report.html")
_IN_NAME = ("llm_bench", "python", "vllm", "torch", "transformers")  # the versions that a default name depends on
_DERIVED_FILES = (*_OUR_NAMES[1:], "over_time.csv", BASELINE, "comparison.csv", "comparison.md", "comparison.xml")


class Changes:
    """What has changed on this machine, or on a running server, since a folder's launches were measured.

    A cluster's workers have other hardware and variables than this process, so there only versions can be told.
    """

    def __init__(self, launches: Sequence[LaunchSpec], on_cluster: bool = False) -> None:
        self._planned = {launch.variant_id: launch for launch in launches}
        self._on_cluster = on_cluster
        self._now: dict[str, Circumstances] = {}
        self._inputs: dict[str, dict[str, str]] = {}
        self._servers: dict[str, Mapping[str, Any] | None] = {}

    def since(self, records: Iterable[RunRecord]) -> list[SetupChange]:
        """The differences from the first of these launches that would not be measured alike today."""
        for record in records:
            if record.variant_id in self._planned and record.settings is not None:
                if record.variant_id not in self._now:
                    self._now[record.variant_id] = self._circumstances(
                        self._planned[record.variant_id], record.is_remote
                    )
                found = Circumstances.of(record).differences(self._now[record.variant_id])
                if found := found + _other_tags(record, self._planned[record.variant_id]) + self._input_changes(record):
                    return found
        return []

    def is_outdated(self, record: RunRecord) -> bool:
        """A command's program and GGUF files count in its `variant_id`, and its other inputs in its record."""
        if record.variant_id in self._planned or not record.config["backend"].get("command"):
            return bool(self._input_changes(record))
        same = (launch for launch in self._planned.values() if launch.case_id == record.case_id)
        return any(launch.identity.weights != record.weights for launch in same)

    def _input_changes(self, record: RunRecord) -> list[SetupChange]:
        """The files and variables that are no longer as this launch found them."""
        then, variant = inputs_of(record), record.variant_id
        if not then or variant not in self._planned:
            return []
        if variant not in self._inputs:
            self._inputs[variant] = LaunchInputs(self._planned[variant].config).fingerprints()
        now = self._inputs[variant]
        # A cluster's worker may have files that this machine lacks.
        return [input_change(name) for name in then if now.get(name, self._on_cluster and then[name]) != then[name]]

    def _circumstances(self, launch: LaunchSpec, is_remote: bool) -> Circumstances:
        versions = None if is_remote else versions_in(launch.python)
        if self._on_cluster:
            return Circumstances(versions=versions, fingerprints=fingerprints(launch.config))
        redactor = Redactor(launch.config)
        return Circumstances(
            hardware=Hardware(**machine.hardware(), gpu_models=None if is_remote else machine.gpu_models()),
            versions=versions,
            environment=redactor.variables(engine_variables()),
            fingerprints=fingerprints(launch.config),
            server=redactor.tree(self._server(launch)) if is_remote else None,
        )

    def _server(self, launch: LaunchSpec) -> Mapping[str, Any] | None:
        keys = launch.config["backend"]
        if (name := digest(keys)) not in self._servers:
            self._servers[name] = launch.backend_options.ask_server(keys)
        return self._servers[name]


def _other_tags(record: RunRecord, launch: LaunchSpec) -> list[SetupChange]:
    """A tag such as a commit says that something has changed which llm-bench cannot see."""
    old, new = record.keys.tags, launch.public["tags"]
    return [
        SetupChange(f"tags.{name}", old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def choose(
    name: str, launches: Sequence[LaunchSpec], changes: Changes, is_finished: Callable[[Path], bool] | None = None
) -> Path:
    """By default a name that only the same cases get in the same circumstances, so that the same command resumes."""
    if chosen := launches[0].output_dir:
        return Path(chosen).expanduser()
    cases = {launch.variant_id: {name: versions_in(launch.python)[name] for name in _IN_NAME} for launch in launches}
    plain = Path("results") / f"{name}-{digest(cases, 8)}"
    folders: Iterator[Path] = (plain.with_name(f"{plain.name}-{number}") for number in itertools.count(1))
    if all(launch.backend_options.starts_engine for launch in launches):
        folders = itertools.chain([plain], folders)
    else:  # a server may have changed in ways that it does not tell, so a finished experiment is measured again
        is_finished = is_finished or (lambda folder: all(is_complete(folder, launch) for launch in launches))
        folders = itertools.filterfalse(is_finished, folders)
    return next(folder for folder in folders if not changes.since(_stored_records(folder).values()))


def choose_new(name: str, launches: Sequence[LaunchSpec]) -> Path:
    """By default a folder that does not exist yet."""
    if chosen := launches[0].output_dir:
        return Path(chosen).expanduser()
    numbered = (Path("results") / f"{name}-{number}" for number in itertools.count(1))
    return next(folder for folder in numbered if not folder.exists())


def plan_only(folder: Path, launches: Sequence[LaunchSpec], gate: GateRecord | None = None) -> None:
    """Make these the planned launches of a claimed folder. A gate does not know beforehand how many it will need."""
    manifest = read_manifest(folder)
    assert manifest, "the folder has been claimed"
    Manifest(id=manifest.id, runs=[launch.run_id for launch in launches], gate=gate).write(folder)


@contextlib.contextmanager
def claim(
    folder: Path, launches: Sequence[LaunchSpec], changes: Changes | None = None, afresh: bool = False
) -> Iterator[list[LaunchSpec]]:
    """Lock the folder, and give the launches that are left to run."""
    with locked(folder, before=_refuse_foreign_files):
        with _plain_errors(folder):
            if afresh or not launches[0].resume:
                _start_afresh(folder)
            changes = changes or Changes(launches)
            stale = outdated(folder, changes)
            left = _left_to_run(folder, launches, stale)
            _adopt(folder, launches, left, changes, stale)
        yield left


@contextlib.contextmanager
def locked(folder: Path, before: Callable[[Path], None]) -> Iterator[None]:
    """`before` may refuse the folder. The system lets go of the lock when the command dies, so none is ever stale."""
    with contextlib.ExitStack() as stack:
        with _plain_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
            before(folder)
            fcntl.flock(stack.enter_context((folder / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@contextlib.contextmanager
def _plain_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise UsageError(
            f"another llm-bench command is writing to {folder}. Wait, or set another output_dir."
        ) from None
    except OSError as error:
        raise UsageError(f"cannot write to output_dir {folder}: {error.strerror}") from None


def _refuse_foreign_files(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        return
    for name in _OUR_NAMES:
        if (folder / name).exists():
            raise UsageError(f"output_dir {folder} already holds {name}, of no known experiment. Choose another.")


def _start_afresh(folder: Path) -> None:
    if read_manifest(folder) is None and not stored_run_ids(folder):  # it also refuses the folder of a newer version
        return
    for run_id in stored_run_ids(folder):
        set_aside(folder, run_id)
    for name in _DERIVED_FILES:  # an old verdict must not pass for this command's, however early it ends
        (folder / name).unlink(missing_ok=True)
    if is_tuning(folder):
        for name in OF_A_SEARCH:
            move_aside(folder, name)


def outdated(folder: Path, changes: Changes) -> set[str]:
    """The launches whose files or variables have changed since, which are therefore measured again."""
    return {run_id for run_id, record in _stored_records(folder).items() if changes.is_outdated(record)}


def _left_to_run(folder: Path, launches: Sequence[LaunchSpec], stale: set[str]) -> list[LaunchSpec]:
    """Launches that took turns are compared round by round, so if one of a repeat must run, all of them do."""
    incomplete = {launch.run_id for launch in launches if launch.run_id in stale or not is_complete(folder, launch)}
    unfinished_repeats = {launch.repeat for launch in launches if launch.run_id in incomplete}

    def took_turns(launch: LaunchSpec) -> bool:
        record = _readable_record(folder, launch.run_id)
        return bool(record and record.interleaving)

    return [
        launch
        for launch in launches
        if launch.run_id in incomplete or (launch.repeat in unfinished_repeats and took_turns(launch))
    ]


def _readable_record(folder: Path, run_id: str) -> RunRecord | None:
    try:
        return read_record(run_folder(folder, run_id))
    except Damaged:
        return None


def _stored_records(folder: Path) -> dict[str, RunRecord]:
    return {id: record for id in stored_run_ids(folder) if (record := _readable_record(folder, id))}


def _adopt(
    folder: Path, launches: Sequence[LaunchSpec], left: Sequence[LaunchSpec], changes: Changes, stale: set[str]
) -> None:
    """A sweep may add cases or repeats to the folder's experiment, or run a part of it, but not replace it."""
    manifest = read_manifest(folder) or Manifest(id=uuid.uuid4().hex, runs=[])
    stored = _stored_records(folder)
    planned = {launch.variant_id: launch for launch in launches}
    # A case that never got as far as a started engine, such as one with a mistyped model, has no claim.
    held = {
        record.variant_id: record for id, record in stored.items() if record.settings is not None and id not in stale
    }
    _refuse_other_cases(folder, held, planned)
    # A launch that is to be measured again will not be pooled with today's, so its circumstances do not matter.
    again = stale | {launch.run_id for launch in left}
    _refuse_other_circumstances(folder, changes.since(record for id, record in stored.items() if id not in again))
    for run_id, record in stored.items():
        if run_id in stale or (record.variant_id not in planned and record.variant_id not in held):
            set_aside(folder, run_id)
    earlier = [run_id for run_id in manifest.runs if run_id not in stale and any(variant in run_id for variant in held)]
    ours = [launch.run_id for launch in launches]
    # The first case is the baseline of the report, so a part of an experiment, or an addition, keeps its order.
    order = ours + earlier if held.keys() <= planned.keys() else earlier + ours
    Manifest(id=manifest.id, runs=list(dict.fromkeys(order))).write(folder)


def _refuse_other_cases(folder: Path, held: Mapping[str, RunRecord], planned: Mapping[str, LaunchSpec]) -> None:
    if held.keys() <= planned.keys() or planned.keys() <= held.keys():
        return
    added = [planned[variant] for variant in planned.keys() - held.keys()]
    if all(any(_is_other_engine(launch, record) for record in _nearest(launch, held)) for launch in added):
        return
    theirs = held[min(held.keys() - planned.keys())]
    raise UsageError(
        f"output_dir {folder} holds another experiment ({theirs.run_id} is not in this one). "
        "Nothing was changed. Set another output_dir, or to add cases, sweep over the old values and the new."
    )


def _nearest(launch: LaunchSpec, held: Mapping[str, RunRecord]) -> list[RunRecord]:
    """The cases of its own backend, if there are any."""
    own = [record for record in held.values() if record.config["backend"]["name"] == launch.public["backend"]["name"]]
    return own or list(held.values())


def _is_other_engine(launch: LaunchSpec, record: RunRecord) -> bool:
    """Whether it does the same work on the same model, with another backend or in another mode."""
    ours, theirs = launch.public["backend"], record.config["backend"]
    if ours.get("model") != theirs.get("model") and None not in (ours.get("model"), theirs.get("model")):
        return False
    case = launch.public_case
    changed = {key for key in case | record.case if not is_same(case.get(key), record.case.get(key))}
    if ours["name"] != theirs["name"]:
        return all(key.startswith("backend.") for key in changed)
    return bool(changed) and changed <= {f"backend.{key}" for key in launch.backend_options.label_keys}


def _refuse_other_circumstances(folder: Path, differences: Sequence[SetupChange]) -> None:
    if differences:
        then = "; ".join(f"{name} {shown(old)}, not {shown(new)}" for name, old, new in differences)
        raise UsageError(
            f"output_dir {folder} holds another experiment, measured with {then}. Nothing was changed. "
            "Set another output_dir and compare the two, or set resume=false to measure afresh."
        )


def is_complete(folder: Path, launch: LaunchSpec) -> bool:
    """Whether the launch finished, and its files are still as it left them."""
    record = _readable_record(folder, launch.run_id)
    if record is None or not record.status.is_complete:
        return False
    files = {run_folder(folder, launch.run_id) / name: size for name, size in record.sizes.items()}
    return all(path.is_file() and path.stat().st_size == size for path, size in files.items())


def set_aside(folder: Path, run_id: str) -> None:
    """Move an earlier attempt out of the tables' sight, and keep it."""
    move_aside(folder, run_folder(Path(), run_id))


def move_aside(folder: Path, inner: str | Path) -> None:
    if (path := folder / inner).exists():
        (folder / "attempts").mkdir(exist_ok=True)
        names = (folder / "attempts" / f"{path.name}.{number}" for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
