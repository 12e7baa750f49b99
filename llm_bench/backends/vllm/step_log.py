"""How steps get from an engine's cores to its launch: through two rings of rows for each core, in mapped files.

A core makes no system call and waits for nobody, and a row can be read before its tokens reach the client.
"""

from __future__ import annotations

import mmap
import os
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm_bench.plugin import PLUGIN, STEP_LOG_ENV
from llm_bench.records.steps import EVENT_FIELDS, STEP_FIELDS, StepBatch

_HEAD_BYTES = 8  # for the count of the rows that were ever written
_RING_BYTES = 4 << 20  # some seconds of the fastest steps, and the launch reads every second
_MARGIN = 0.2  # of a ring, which is more than one write fills
_RINGS = {"steps": len(STEP_FIELDS), "events": len(EVENT_FIELDS)}


class Ring:
    """One process writes, and one reads. A reader that falls a whole ring behind loses the oldest rows."""

    def __init__(self, path: Path, width: int) -> None:
        with path.open("r+b") as file:
            self._map = mmap.mmap(file.fileno(), 0)
        self._written = memoryview(self._map)[:_HEAD_BYTES].cast("q")
        self._width, self._size = width, (len(self._map) - _HEAD_BYTES) // (8 * width)
        self._values = memoryview(self._map)[_HEAD_BYTES:].cast("d")[: self._size * width]
        self.count = 0  # of the rows that this end has written or read

    def write(self, values: Sequence[float]) -> None:
        """Whole rows, one after the other."""
        start = self.count % self._size * self._width
        fitting = array("d", values[: len(self._values) - start])
        self._values[start : start + len(fitting)] = fitting
        self._written[0] = self.count = self.count + len(fitting) // self._width
        if len(fitting) < len(values):
            self.write(values[len(fitting) :])

    def read(self) -> Any:
        """It leaves out the rows that the writer may have been overwriting meanwhile."""
        numbers = np.arange(self.count, self._written[0])[-self._size :]
        rows = np.asarray(self._values).reshape(-1, self._width)[numbers % self._size]
        self.count = numbers[-1] + 1 if len(numbers) else self.count
        return rows[numbers >= self._written[0] - self._size * (1 - _MARGIN)]


def rings_of(folder: Path, core: int) -> list[Ring]:
    """That of its steps, and that of its events."""
    return [Ring(folder / f"{core}.{name}", width) for name, width in _RINGS.items()]


class StepLog:
    """The launch's end. The cores are numbered replica by replica, and then by their data-parallel rank."""

    def __init__(self, replicas: int, ranks: int) -> None:
        self._home, self._ranks = tempfile.TemporaryDirectory(), ranks
        folder, cores = Path(self._home.name), range(replicas * ranks)
        for core in cores:
            for name in _RINGS:  # written in full, since a mapped hole on a full disk would kill the core
                (folder / f"{core}.{name}").write_bytes(bytes(_RING_BYTES))
        self._rings = [rings_of(folder, core) for core in cores]

    def variables(self, base: dict[str, str], replica: int = 0) -> dict[str, str]:
        """`base`, and what makes the cores of this replica record."""
        given = os.environ | base
        variables = {STEP_LOG_ENV: f"{replica * self._ranks}:{self._home.name}"}
        if "VLLM_PLUGINS" in given:  # vLLM then loads no others
            variables["VLLM_PLUGINS"] = _with_name(given["VLLM_PLUGINS"], PLUGIN)
        return base | variables

    def unlink(self) -> None:
        """Once the cores have mapped their rings."""
        self._home.cleanup()

    def read(self) -> StepBatch:
        return StepBatch(*(np.concatenate([ring.read() for ring in kind]) for kind in zip(*self._rings, strict=True)))


def _with_name(names: str, name: str) -> str:
    return ",".join(dict.fromkeys(filter(None, [*names.split(","), name])))
