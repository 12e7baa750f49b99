"""Versions of the weights, from a sender process to the engine, and the proof that they arrived."""

from __future__ import annotations

from pathlib import Path

from llm_bench.bench import Bench
from llm_bench.errors import RunError, Unsupported
from llm_bench.host.remote_object import RemoteObject
from llm_bench.records import Checksum, JoinGroup, SyncWeights
from llm_bench.records.findings import OWN_TRANSPORT


class Weights:
    def __init__(self, bench: Bench, scratch: Path, checkpoint: str | None = None) -> None:
        model = bench.model
        if model.folder is None or "quantization_config" in model.config:
            raise Unsupported("new weights can be made only for a model with a config that is not quantised")
        self.bench, self.scratch, self.version = bench, scratch, 0
        detail = "new weights travel by llm-bench's own transport, and not through vLLM's weight_transfer_config"
        bench.finding(*OWN_TRANSPORT(detail))
        self.sender = RemoteObject(
            "sender", "llm_bench.weights.sender.Sender", model.folder, model.trust_remote_code, checkpoint
        )

    def join(self) -> str:
        """Put the sender and every worker in one group, and return its transport."""
        bench = self.bench
        size = 1 + len(bench.command(Checksum()))
        group = JoinGroup(
            str(self.scratch / "group"), size, self.sender.call("pick_transport", list(bench.backend.gpus()))
        )
        self.sender.begin("join", group.path, group.size, group.transport)
        bench.command(group)
        self.sender.result()
        return group.transport

    def next_version(self, broadcast: bool = False) -> SyncWeights:
        """The command for a new version. After a broadcast, collect the sender's result."""
        self.version += 1
        self._before = [worker["live"] for worker in self.bench.command(Checksum())]
        size, self._checksum = self.sender.call("make", self.version, self.bench.settings.get("dtype", "float32"))
        if broadcast:
            self.sender.begin("send")
        else:
            self.sender.call("save", self.scratch / "checkpoint")
        return SyncWeights(self.version, size, None if broadcast else str(self.scratch / "checkpoint"))

    def prove(self) -> None:
        sent = {"live": self._checksum, "received": self._checksum, "sampled": self.sender.call("sampled_checksum")}
        for worker, before in zip(self.bench.command(Checksum()), self._before, strict=True):
            proof = "live" if worker["whole"] else "sampled" if "sampled" in worker else "received"
            if int(worker[proof]) != sent[proof] or worker["live"] == before:
                raise RunError(
                    f"version {self.version} of the weights did not take effect: the sender's checksum is "
                    f"{sent[proof]}, and a worker's is {worker[proof]}"
                    + (", as before" if worker["live"] == before else "")
                )
