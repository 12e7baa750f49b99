"""Takes the names of machines and their paths out of what goes into a baseline, which is meant to be committed."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

import msgspec

from llm_bench.config.options import each, flatten
from llm_bench.config.secrets import marked
from llm_bench.host.machine import names_a_place
from llm_bench.store.run_record import RunRecord

_PATH_KEYS = ("workload.path", "backend.python", "scenario.adapters", "scenario.checkpoint", "output_dir")
_OUR_WORDS = ("_target_", "name", "serving_mode", "device")  # a machine may be called `server` or `cuda`
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|0\.0\.0\.0|\[::1?]")
_HOST_OF_URL = r"(?:(?<=://)|(?<=>@))(?:[\w.-]+|\[[\da-f:]+])(?![\w.:-]*@)"
_ADDRESS = r"(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\w)"
_REST_OF_PATH = r"""(?:\\ |[^\s"'`:;,()<>\[\]{}|&\\])*"""
_BEFORE_PATH = r"(?:file|unix)://|(?<= -\w)|(?<=\\n)|(?<![\w/.}\]*%])(?<!<path>)(?:~\w*|\.\.?)?"
_PATH = rf"(?:{_BEFORE_PATH})/(?!/|v\d+/|health\b|metrics\b)(?=[\w.]){_REST_OF_PATH}"
_QUOTED_PATH = r"""(?<=["'])/(?!v\d+/)(?:(?! -)[^"'\n;&|<>])+/[^\s"'/]*(?=["'])"""  # it may have spaces


def _paths_in(record: RunRecord) -> Iterator[str]:
    """Those that a pattern would miss, since they are relative or have spaces."""
    for key, value in flatten(record.config).items():
        for text in map(str, value if isinstance(value, list) else [value]):
            is_line = key == "backend.command" and (text == value or " -" in text)
            if "/" in text and not is_line and (key in _PATH_KEYS or text.startswith(("/", "~/", "./", "../"))):
                yield text


class Anonymiser:
    def __init__(self, records: Collection[RunRecord]) -> None:
        hosts = {name for record in records for name in (record.hardware.host, record.hardware.host.partition(".")[0])}
        urls = " ".join(str(url) for record in records for url in each(record.keys.backend.base_url))
        hosts.update(re.findall(_HOST_OF_URL, urls))
        paths = {path for record in records for path in _paths_in(record)}
        self._pattern = re.compile(
            rf"(?P<path>(?<![\w/])(?:{_any_of(paths)}){_REST_OF_PATH}|{_QUOTED_PATH}|{_PATH})|"
            rf"(?P<gpu>\b(?:GPU|MIG)-[\da-f][\da-f-]*\b)|"
            rf"(?P<host>{_HOST_OF_URL}|{_ADDRESS}|(?<![^\W_])(?:{_any_of(hosts)})(?![^\W_]))"
        )

    def text(self, text: str) -> str:
        return self._pattern.sub(_stand_in, text)

    def _tree(self, value: Any) -> Any:
        """What has changed is marked, so that a comparison still finds the same differences."""
        if isinstance(value, dict):
            return {
                key: inner if key.rpartition(".")[2] in _OUR_WORDS and str(inner).isidentifier() else self._tree(inner)
                for key, inner in value.items()
            }
        if isinstance(value, list):
            return list(map(self._tree, value))
        return marked(self.text(value), value) if isinstance(value, str) else value

    def record(self, record: RunRecord) -> RunRecord:
        """Without what no comparison reads."""
        variables = record.environment
        return msgspec.structs.replace(
            record,
            label=self._tree(record.label),
            case=self._tree(record.case),
            config=self._tree(record.config | {"output_dir": None}),
            settings=self._tree(record.settings),
            environment=variables
            and self._tree({name: variables[name] for name in variables if not names_a_place(name)}),
            hardware=msgspec.structs.replace(record.hardware, host=marked("<host>", record.hardware.host)),
            gpus=[msgspec.structs.replace(gpu, uuid="") for gpu in record.gpus],
            engine_gpus=[],
            command=None,
            absent_meters={meter: self.text(why) for meter, why in record.absent_meters.items()},
            error=record.error and self.text(record.cause),
        )


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)"


def _stand_in(found: re.Match[str]) -> str:
    """A file keeps its own name."""
    if found.lastgroup == "path":
        end = re.search(r"(/[\w.+-]+\.[A-Za-z]\w*)?\.?$", found[0])
        return f"<path>{end[0] if end else ''}"
    return found[0] if _LOOPBACK.fullmatch(found[0]) else f"<{found.lastgroup}>"
