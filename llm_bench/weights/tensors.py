"""Moving weights between processes: checkpoints, a broadcast group and a checksum. Imports torch."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

_WAIT = timedelta(seconds=300)


def checksum(tensors: Iterable[Any]) -> int:
    """The sum of the values' float32 bit patterns. Fusing, transposing and zero padding leave it unchanged."""
    total = 0
    for tensor in tensors:
        for part in tensor.detach().reshape(-1).split(1 << 24):
            total += int((part.float() + 0.0).view(torch.int32).sum(dtype=torch.int64))  # + 0.0 turns -0.0 into 0.0
    return total


def read_checkpoint(folder: Path) -> Iterator[tuple[str, Any]]:
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 - not a dict
                yield name, tensors.get_tensor(name)


class Group:
    """The sender, rank 0, and the workers. It stands apart from the default group, which belongs to vLLM."""

    def __init__(self, path: str, rank: int, size: int, transport: str, device: Any) -> None:
        store = dist.FileStore(path, size)  # unlike a TCP store, it opens no port
        store.set_timeout(_WAIT)
        if transport == "nccl":
            self._group, self._device = dist.ProcessGroupNCCL(store, rank, size, _WAIT), device
        else:
            self._group, self._device = dist.ProcessGroupGloo(store, rank, size, _WAIT), torch.device("cpu")

    def _share(self, tensor: Any) -> Any:
        self._group.broadcast(tensor, 0).wait()
        return tensor

    def send(self, weights: Mapping[str, Any]) -> None:
        shapes = [(name, list(t.shape), str(t.dtype).removeprefix("torch.")) for name, t in weights.items()]
        header = torch.frombuffer(bytearray(json.dumps(shapes).encode()), dtype=torch.uint8)
        for tensor in (torch.tensor([len(header)]), header, *weights.values()):
            self._share(tensor.to(self._device).contiguous())

    def receive(self) -> Iterator[tuple[str, Any]]:
        length = int(self._share(torch.empty(1, dtype=torch.int64, device=self._device)))
        header = self._share(torch.empty(length, dtype=torch.uint8, device=self._device))
        for name, shape, dtype in json.loads(header.cpu().numpy().tobytes()):
            yield name, self._share(torch.empty(shape, dtype=getattr(torch, dtype), device=self._device))
