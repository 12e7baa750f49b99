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

SENDER_RANK = 0
_WAIT = timedelta(seconds=300)
_CHUNK_VALUES = 1 << 24  # bounds the memory of a checksum's float32 copy


def checksum(tensors: Iterable[Any]) -> int:
    """The sum of the values' float32 bit patterns. Fusing, transposing and zero padding leave it unchanged."""
    total = 0
    for tensor in tensors:
        for chunk in tensor.detach().reshape(-1).split(_CHUNK_VALUES):
            values = chunk.float() + 0.0  # Adding zero turns -0.0 into 0.0.
            total += int(values.view(torch.int32).sum(dtype=torch.int64))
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
            self._group = dist.ProcessGroupNCCL(store, rank, size, _WAIT)
            self._device = device
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, _WAIT)
            self._device = torch.device("cpu")

    def send(self, weights: Mapping[str, Any]) -> None:
        """A receiver must know each tensor's size beforehand, so a header goes first, and its length before that."""
        entries = [
            (name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in weights.items()
        ]
        header = torch.frombuffer(bytearray(json.dumps(entries).encode()), dtype=torch.uint8)
        self._send_tensor(torch.tensor([len(header)]))
        self._send_tensor(header)
        for tensor in weights.values():
            self._send_tensor(tensor)

    def receive(self) -> Iterator[tuple[str, Any]]:
        header_bytes = int(self._receive_tensor([1], torch.int64))
        header = self._receive_tensor([header_bytes], torch.uint8)
        for name, shape, dtype in json.loads(header.cpu().numpy().tobytes()):
            yield name, self._receive_tensor(shape, getattr(torch, dtype))

    def _send_tensor(self, tensor: Any) -> None:
        on_device = tensor.to(self._device).contiguous()
        self._group.broadcast(on_device, SENDER_RANK).wait()

    def _receive_tensor(self, shape: list[int], dtype: Any) -> Any:
        tensor = torch.empty(shape, dtype=dtype, device=self._device)
        self._group.broadcast(tensor, SENDER_RANK).wait()
        return tensor
