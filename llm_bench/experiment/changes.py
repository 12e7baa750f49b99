"""What has changed on this machine, or on a running server, since a folder's launches were measured."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llm_bench.analysis.setup import Circumstances, SetupChange, input_change, inputs_of
from llm_bench.config.identity import digest
from llm_bench.config.inputs import Inputs
from llm_bench.config.secrets import Redactor, fingerprints
from llm_bench.host import machine
from llm_bench.host.environment import engine_variables
from llm_bench.launch.spawn import versions_in
from llm_bench.launch.spec import LaunchSpec
from llm_bench.store.run_record import Hardware, RunRecord


class Changes:
    """A cluster's workers have other hardware and variables than this process, so there only versions can be told."""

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
                    self._now[record.variant_id] = self._of(self._planned[record.variant_id], record.is_remote)
                found = Circumstances.of(record).differences(self._now[record.variant_id])
                if found := found + _other_tags(record, self._planned[record.variant_id]) + self._of_inputs(record):
                    return found
        return []

    def is_outdated(self, record: RunRecord) -> bool:
        """A command's program and GGUF files count in its `variant_id`, and its other inputs in its record."""
        if record.variant_id in self._planned or not record.config["backend"].get("command"):
            return bool(self._of_inputs(record))
        same = (launch for launch in self._planned.values() if launch.case_id == record.case_id)
        return any(launch.identity.weights != record.weights for launch in same)

    def _of_inputs(self, record: RunRecord) -> list[SetupChange]:
        """The files and variables that are no longer as this launch found them."""
        then, variant = inputs_of(record), record.variant_id
        if not then or variant not in self._planned:
            return []
        if variant not in self._inputs:
            self._inputs[variant] = Inputs(self._planned[variant].config).fingerprints()
        now = self._inputs[variant]
        # A cluster's worker may have files that this machine lacks.
        return [input_change(name) for name in then if now.get(name, self._on_cluster and then[name]) != then[name]]

    def _of(self, launch: LaunchSpec, is_remote: bool) -> Circumstances:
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
