"""The two ways in which new weights reach an engine's workers: from files, or by a broadcast. Imports torch."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import safe_open

SENDER_RANK = 0
_WAIT = timedelta(seconds=300)
_WARM_UP_BYTES = (8, 32 << 20)


def read_checkpoint(folder: Path) -> Iterator[tuple[str, Any]]:
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 - not a dict
                yield name, tensors.get_tensor(name)


class BroadcastGroup:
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
        # NCCL sets itself up in the first broadcast, and connects more channels in the first large one.
        for size_bytes in _WARM_UP_BYTES:
            self._receive_tensor([size_bytes], torch.uint8).cpu()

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
