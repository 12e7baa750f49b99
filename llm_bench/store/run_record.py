"""run.json: what a launch was to do, what it ran on, and how it ended."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import msgspec

from llm_bench.errors import describe
from llm_bench.records import Metric
from llm_bench.records.metrics import PERCENTILES, stat_name
from llm_bench.store.layout import RECORD, SCHEMA_VERSION
from llm_bench.store.text_files import write_json

UnixTime = Annotated[float, msgspec.Meta(ge=0, le=9e9)]
# These are left out of the file until they are known.
_LATE_KEYS = (
    "environment", "fingerprints", "interleaving", "seed", "settings", "load_read_bytes", "scenario_metrics", "error",
    "trials", "ended_at", "command", "resets_cache", "skipped", "forecast",
)  # fmt: skip
# A finished launch has these. Their defaults would mislabel its figures.
_KEYS_OF_A_FINISHED_LAUNCH = ("local", "simulated", "no_weights")
LOG_FOLLOWS = ". Log: "  # in a launch's error


class Damaged(Exception):
    """A launch's files cannot be trusted."""


class RunStatus(StrEnum):
    RUNNING = "running"
    OK = "ok"
    UNSUPPORTED = "unsupported"
    FAILED = "failed"
    INTERRUPTED = "interrupted"
    # Only a reader gives these two.
    DAMAGED = "damaged"
    MISSING = "missing"

    @property
    def is_complete(self) -> bool:
        """Whether the launch is no failure, and so is not run again."""
        return self in (RunStatus.OK, RunStatus.UNSUPPORTED)


class Hardware(msgspec.Struct, omit_defaults=True):
    host: str
    os: str
    cpu: str
    cpu_count: int
    cores: list[int]
    ram_bytes: int
    cpu_quota: float | None = None  # in cores
    gpu_models: list[str] | None = None  # that a local engine could see


class MeteredGpu(msgspec.Struct):
    index: int
    uuid: str
    name: str
    power_limit_w: float | None = None
    max_clock_mhz: int | None = None
    max_memory_clock_mhz: int | None = None


class Interleaving(msgspec.Struct, frozen=True):
    """Launches with the same `id` were loaded together, and their trials with the same `round` ran side by side."""

    id: str
    launches: int


Ranges = dict[str, tuple[float, float]]


class Forecast(msgspec.Struct, frozen=True):
    """What a step model rests on. `errors` and `ranges` are for the steps that only decode, and for the rest."""

    source: str  # in words
    errors: tuple[float, float]  # as shares, for a 95% interval
    ranges: list[Ranges]  # of the sizes of the calibration's steps
    is_of_table: bool = False  # so nothing is known of the engine, or of what lies around its steps


class ScenarioMetrics(msgspec.Struct):
    """What a user's own scenario declares. It is stored because only the child imports that scenario."""

    headline: tuple[str, ...] = ()
    gated: tuple[str, ...] = ()
    own: tuple[Metric, ...] = ()


class _Backend(msgspec.Struct):
    name: Any
    serving_mode: Any = None
    model: Any = None
    base_url: Any = None


class _Slo(msgspec.Struct):
    ttft: float | None = None
    tpot: float | None = None
    e2e_latency: float | None = None


class _Scenario(msgspec.Struct):
    name: Any
    slo: _Slo | float | str | bool | list[Any] | None = None  # a user's scenario may mean something else by it


class _Workload(msgspec.Struct):
    name: Any


class _Meters(msgspec.Struct):
    energy: bool
    memory: bool
    min_window_s: float
    price_per_kwh: float | None
    price_per_hour: float | None = None


class _KnownKeys(msgspec.Struct):
    """The part of a config that the analysis reads. A user's own backend may give its keys any type."""

    backend: _Backend
    scenario: _Scenario
    workload: _Workload
    meters: _Meters
    repeat: int
    tags: dict[str, str] = {}
    percentiles: list[Annotated[float, msgspec.Meta(gt=0, lt=100)]] = []


class RunRecord(msgspec.Struct, kw_only=True, dict=True):
    """The parent fills it in as the launch goes on, and writes it after each change."""

    # Known before the child starts.
    schema_version: int = SCHEMA_VERSION
    run_id: str
    case_id: str
    variant_id: str
    label: str
    status: RunStatus
    started_at: UnixTime
    monotonic_origin_s: float  # the reading of the clock that the other files count from
    swept: list[str]
    case: dict[str, Any]
    weights: str | None = None  # a fingerprint
    config: dict[str, Any]  # without secrets
    versions: dict[str, str | None]
    hardware: Hardware
    environment: dict[str, str] | None = None  # the variables that engines read
    fingerprints: dict[str, str] | None = None  # of the config's masked values that may not be secrets
    gathered: bool = False  # it ran on a cluster's worker that could not see the experiment's folder
    interleaving: Interleaving | None = None
    command: str | None = None  # that runs its experiment again, without secrets

    # Known once the child has made its backend. `Backend` explains the first four.
    local: bool = False
    simulated: bool = False
    blocking: bool = False
    client_apart: bool = False
    no_weights: bool = False
    resets_cache: bool | None = None  # each trial starts from an empty prefix cache
    scenario_metrics: ScenarioMetrics | None = None
    forecast: Forecast | None = None
    seed: int | None = None
    adapters: dict[str, int | str] = {}  # the rank of each

    # Known once the engine has started.
    settings: dict[str, Any] | None = None  # as the engine reports them
    load_read_bytes: int | None = None  # from the disk, while the engine loaded
    engine_gpus: list[str] = []  # the UUIDs that the engine reports
    gpus: list[MeteredGpu] = []
    gpu_driver: str | None = None
    absent_meters: dict[str, str] = {}  # why each has no readings
    grid_intensity: float | None = None

    # Known at the end.
    skipped: dict[str, int] | None = None  # how many of the workload's requests, for each cause
    error: str | None = None
    bad_input: bool = msgspec.field(default=False, name="usage")
    trials: int | None = None
    ended_at: UnixTime | None = None
    sizes: dict[str, int] = {}  # of the raw files, in bytes

    extra: dict[str, Any] = {}  # further top-level keys, which a user's scenario could add to older files

    @cached_property
    def keys(self) -> _KnownKeys:
        """The config's well-known keys, as in `record.keys.scenario.name`."""
        return msgspec.convert(self.config, _KnownKeys)

    @property
    def slo_limits(self) -> dict[str, float | None]:
        slo = self.keys.scenario.slo
        return msgspec.structs.asdict(slo) if isinstance(slo, _Slo) else {}

    @property
    def percentiles(self) -> Sequence[float]:
        return self.config.get("percentiles") or PERCENTILES

    @cached_property
    def unwanted_stats(self) -> set[str]:
        """Those that are always computed, and that the user has left out of the tables."""
        return {stat_name(each) for each in PERCENTILES if each not in self.percentiles}

    @property
    def model(self) -> Any:
        """The model that was asked for, or else the one that a server said it serves."""
        return self.keys.backend.model or self.setting("model")

    @property
    def set_apart(self) -> str:
        """The number that a reader adds to its `variant_id`, if its circumstances differ from its case's."""
        return self.variant_id.rpartition("/")[2].partition("-")[2]

    @property
    def cause(self) -> str:
        """Its error without the path of its log, which is another in each launch."""
        return (self.error or "").partition(LOG_FOLLOWS)[0]

    @property
    def is_virtual(self) -> bool:
        return self.simulated and self.config["backend"].get("clock") == "virtual"

    @property
    def lacks_mode_cost(self) -> bool:
        """Whether its front end and the gaps between its steps take no time, since nothing has measured them."""
        return self.is_virtual and (self.forecast is None or self.forecast.is_of_table)

    @property
    def embeds(self) -> bool:
        return self.config["workload"].get("task") == "embed"

    @property
    def is_job(self) -> bool:
        return self.config["scenario"].get("_target_") == "llm_bench.scenarios.job.Job"

    @property
    def has_short_rounds(self) -> bool:
        """In raw files of version 2, each round of `serve` starts on an idle engine and drains."""
        return self.schema_version == 2 and bool(self.interleaving) and self.keys.scenario.name == "serve"

    @property
    def is_remote(self) -> bool:
        """Whether it measures a running server, so that its hardware and versions are only the client's."""
        return bool(self.servers) or (not self.local and self.settings is not None)

    @property
    def spans_machines(self) -> bool:
        """Whether some of the engine's workers ran where the meters cannot see them."""
        return bool(self.setting("other_machines"))

    @property
    def is_from_command(self) -> bool:
        """Whether a command line started its server, so that this environment's packages are not the engine's."""
        return self.local and self.client_apart and bool(self.config["backend"].get("command"))

    @property
    def may_use_unmetered_gpus(self) -> bool:
        """For a launch that meters none."""
        if self.is_from_command:
            return bool(self.hardware.gpu_models) and self.config["meters"].get("gpus") is None
        return self.setting("device") == "cuda" or self.spans_machines

    @property
    def servers(self) -> set[str]:
        """The running servers that it measures, each as its URL without a login or a query."""
        urls = None if self.local else self.keys.backend.base_url
        return {
            re.sub(r"(?<=//)[^/]*@|\?.*", "", str(url)) for url in (urls if isinstance(urls, list) else [urls]) if url
        }

    @property
    def sweeps_speed(self) -> bool:
        """Whether its `workload.speed` is one load among those of its experiment."""
        return "workload.speed" in self.swept and self.keys.scenario.name == "serve"

    def counts_neighbours(self, metric: Metric) -> bool:
        """Whether that figure includes the other engines that it took turns with. A cost by the hour does not."""
        is_by_hour = metric.unit == "currency" and self.keys.meters.price_per_kwh is None
        return bool(self.interleaving) and metric.of_machine and not is_by_hour

    def setting(self, name: str) -> Any:
        return (self.settings or {}).get(name)

    def has_key(self, key: str) -> bool:
        """In a sweep over several backends, scenarios or workloads, each has only its own."""
        return has_key(self.config, key)

    def swept_value(self, key: str) -> Any:
        """The value of a dotted key, as a table's cell holds it. A group stands as its name."""
        if key in ("backend", "scenario", "workload"):
            return self.config[key]["name"]
        if key.startswith("tags."):
            return self.keys.tags.get(key.removeprefix("tags."))
        value = self.value_of(key)
        return json.dumps(value) if isinstance(value, dict | list) else value

    def value_of(self, key: str) -> Any:
        value: Any = self.config
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return value

    def as_dict(self) -> dict[str, Any]:
        """The contents of run.json."""
        content = msgspec.to_builtins(self, enc_hook=str)
        for key in _LATE_KEYS:
            if content[key] is None:
                del content[key]
        extra = content.pop("extra")
        return content | {key: value for key, value in extra.items() if key not in _STORED_KEYS}

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, self.as_dict())


def has_key(config: Mapping[str, Any], key: str) -> bool:
    group, name, *_ = f"{key}.".split(".")
    return group not in ("backend", "scenario", "workload") or name in ("", "python", *config[group])


_STORED_KEYS = frozenset(RunRecord.__struct_encode_fields__) - {"extra"}


def read_record(folder: Path) -> RunRecord:
    """Raises Damaged unless every field, and every key that the analysis reads, has its type."""
    try:
        content = json.loads((folder / RECORD).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise Damaged(f"{RECORD}: {describe(error)}") from None
    return record_from(content)


def record_from(content: Any) -> RunRecord:
    version = content.get("schema_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise Damaged(f"{RECORD}: it has no schema_version")
    if version > SCHEMA_VERSION:
        raise Damaged(f"it has schema version {version}, and this llm-bench reads up to {SCHEMA_VERSION}. Upgrade.")
    # A path or a tag may have a byte that is not UTF-8, which no table can hold.
    content = json.loads(json.dumps(content, ensure_ascii=False).encode(errors="replace"))
    extra = {key: value for key, value in content.items() if key not in _STORED_KEYS}
    try:
        record = msgspec.convert(content | {"extra": extra}, RunRecord)
    except msgspec.ValidationError as error:
        raise Damaged(f"{RECORD}: {error}") from None
    if record.status == RunStatus.OK and (missing := set(_KEYS_OF_A_FINISHED_LAUNCH) - content.keys()):
        raise Damaged(f"{RECORD}: it has no {min(missing)}")
    try:
        record.keys  # noqa: B018 - checks them
    except msgspec.ValidationError as error:
        raise Damaged(f"{RECORD}: in its config: {error}") from None
    return record
