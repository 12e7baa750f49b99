"""What one launch is to do: its validated config, its ids, and the names of its case and its folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from llm_bench.backends.options import BackendOptions
from llm_bench.config.choices import BACKEND, GROUPS, SCENARIO, WORKLOAD
from llm_bench.config.identity import Identity, digest, identify
from llm_bench.config.meters import Meters
from llm_bench.config.options import allowed_values, flatten
from llm_bench.config.schema import validate
from llm_bench.config.secret_names import REFERENCE, secrecy_of
from llm_bench.config.secrets import ENVIRONMENT, Redactor, marked, without_credentials
from llm_bench.errors import UsageError
from llm_bench.scenarios.base import Scenario
from llm_bench.store.run_record import has_key
from llm_bench.workloads.settled import settled


def _is_stored_by_name(config: Mapping[str, Any], key: str, named: Any) -> bool:
    """The analysis reads a choice among our own words. A tag or a case's name exists only to be shown."""
    group_name, _, inner = key.partition(".")
    group = next((group for group in GROUPS if group.name == group_name), None)
    choice = group.with_target(config[group_name]["_target_"]) if group else None
    if inner == "_target_" or (choice and allowed_values(choice.options, inner)):
        return False
    return not (group_name == "tags" or inner == "name") or any(map(secrecy_of, REFERENCE.findall(str(named))))


@dataclass(frozen=True)
class LaunchSpec:
    config: dict[str, Any] = field(repr=False)  # may hold secrets
    public: dict[str, Any]  # the same, with the secrets masked and variables by their names
    identity: Identity
    swept: tuple[str, ...]  # the keys that differ between the cases of its experiment
    import_paths: tuple[str, ...]
    command: str | None = None  # that runs its experiment again

    @classmethod
    def of(cls, keys: Mapping[str, Any], swept: Sequence[str] = (), import_paths: Sequence[str] = ()) -> LaunchSpec:
        try:
            config = settled(validate({key: value for key, value in keys.items() if key != ENVIRONMENT}))
        except UsageError as error:
            raise UsageError(Redactor(keys).text(str(error))) from None
        identity = identify(config, swept)
        if environment := keys.get(ENVIRONMENT):
            named = {key: text for key, text in environment["named"].items() if _is_stored_by_name(config, key, text)}
            config[ENVIRONMENT] = environment | {"named": named}
        return cls(config, Redactor(config).config(), identity, tuple(swept), tuple(import_paths))

    @property
    def public_case(self) -> dict[str, Any]:
        """What stands as a variable's name is marked, or two models could pass for one."""
        case, flat, public = self.identity.case, flatten(without_credentials(self.config)), flatten(self.public)
        shown = Redactor(self.config).config(case)
        for key in case:
            if case[key] == flat.get(key) and REFERENCE.search(str(public.get(key))):  # a file stands as its contents
                shown[key] = marked(str(public[key]), case[key])
        if "workload.params" in case and REFERENCE.search(params := json.dumps(self.public["workload"]["params"])):
            shown["workload.params"] = marked(params, case["workload.params"])
        return shown

    @property
    def case_id(self) -> str:
        return self.identity.case_id

    @property
    def variant_id(self) -> str:
        return self.identity.variant_id

    @property
    def repeat(self) -> int:
        return int(self.config["repeat"])

    def repeated(self, repeat: int) -> LaunchSpec:
        """Another launch of the same case."""
        return replace(self, config=self.config | {"repeat": repeat}, public=self.public | {"repeat": repeat})

    @property
    def interleave(self) -> bool:
        return bool(self.config["interleave"])

    @property
    def resume(self) -> bool:
        return bool(self.config["resume"])

    @property
    def output_dir(self) -> str | None:
        return self.config["output_dir"]

    @property
    def python(self) -> str | None:
        """Another environment's interpreter, if the child is to run there."""
        return self.config["backend"].get("python")

    @property
    def meters(self) -> Meters:
        return Meters(**self.config["meters"])

    @property
    def start_limit_s(self) -> float:
        return float(self.config["limits"]["start_s"])

    @property
    def stall_limit_s(self) -> float:
        timeout_s = self.config["scenario"].get("timeout_s", Scenario.timeout_s)
        return float(self.config["limits"]["stall_s"] or 2 * timeout_s + 30)

    @property
    def backend_options(self) -> type[BackendOptions]:
        return BACKEND.options_class(self.config["backend"])

    @property
    def run_id(self) -> str:
        """The name of its folder: short and safe, whatever the overrides hold."""
        backend = self.public["backend"]
        words = backend["name"], backend.get("serving_mode"), self.public["scenario"]["name"]
        name = re.sub(r"[^A-Za-z0-9_-]+", "_", "-".join(str(word) for word in words if word))
        return f"{name[:60].lstrip('-')}-{self.variant_id}-r{self.repeat}"

    @property
    def label(self) -> str:
        """The name of its case: the backend's own words, and each swept key that nothing else shows."""
        shown = {"backend", *(f"backend.{key}" for key in self.backend_options.label_keys), *self._point_keys()}
        words = [self.backend_options.label(self.public["backend"])]
        keys = [key for key in self.swept if key not in shown and has_key(self.config, key)]
        words += [f"{key.rpartition('.')[2]}={self.value_of(key)}" for key in keys]
        return " ".join(words)

    def _point_keys(self) -> list[str]:
        """The keys that the points show, if both the scenario and the workload describe theirs."""
        scenario = SCENARIO.options_class(self.config["scenario"]).point_keys
        workload = WORKLOAD.options_class(self.config["workload"]).point_keys
        if not (scenario and workload):
            return []
        return [f"scenario.{key}" for key in scenario] + [f"workload.{key}" for key in workload]

    def value_of(self, key: str) -> Any:
        """A group stands as its name, and a whole dict as its hash."""
        flat = flatten(self.public)
        if name := flat.get(f"{key}.name"):
            return name
        if key in flat:
            return flat[key]
        inner = {name: value for name, value in flat.items() if name.startswith(f"{key}.")}
        return digest(inner, 6) if inner else None
