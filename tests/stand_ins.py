"""Backends that stand in for hardware, or that misbehave in a known way."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from steady_backend import SteadyBackend

from llm_bench import records
from tests.processes import started_with
from tests.virtual import VirtualEngine


class Modelled(VirtualEngine):
    """Models what a GPU engine does on each command. `fakes` names one that it only pretends to do."""

    commands = frozenset(records.Command.__subclasses__()) - {records.Profile, records.JoinGroup}

    def __init__(self, model, fakes=None, command_ms=30):
        super().__init__(ttft_s=0.002, tpot_s=0.002, model=model)
        self.fakes, self.command_s = fakes, command_ms / 1000
        self.adapters, self.checksum, self.asleep, self.log = {}, 1, set(), []

    def next_token(self, request, position):
        assert not self.asleep
        return 3 + (super().next_token(request, position) + self.checksum + self.adapters.get(request.adapter, 0)) % 499

    def obey(self, command):
        if command.kind not in ("reset_cache", "measure_memory", "checksum", "list_adapters"):
            self.log.append(command)
            self.block(self.command_s)
        really = command.kind != self.fakes
        match command:
            case records.LoadAdapter(name, path):
                self.adapters[name] = really * (1 + sum(Path(path, "adapter_model.safetensors").read_bytes()) % 400)
            case records.UnloadAdapter(name) if really:
                del self.adapters[name]
            case records.ListAdapters():
                return sorted(self.adapters)
            case records.Sleep(level) if really:
                self.asleep, self.checksum = {"weights", "kv_cache"}, self.checksum if level == 1 else 0
            case records.Wake(part):
                self.asleep -= {part} if part else self.asleep
                self.checksum += not really  # wakes with damaged weights
            case records.SyncWeights(path=path) if really:
                from llm_bench.weights.checksum import checksum
                from llm_bench.weights.transfer import read_checkpoint

                assert "weights" not in self.asleep
                self.checksum = checksum(tensor for _, tensor in read_checkpoint(Path(path)))
            case records.Checksum():
                return [{"live": self.checksum, "whole": True}]
            case records.MeasureMemory():
                return [{"bytes": 1000 - 300 * ("weights" in self.asleep) - 600 * ("kv_cache" in self.asleep)}]


class Remembering(SteadyBackend):
    """Reports cache hits on every request."""

    def submit(self, id, job):
        super().submit(id, job)
        self.running[id][1].cached_tokens = 16


class Recording(SteadyBackend):
    def start(self):
        self.seen = []
        return {}

    def submit(self, id, job):
        self.seen.append(job)
        super().submit(id, job)


class OnGpus(SteadyBackend):
    """Claims the GPUs in STAND_IN_USES, and tells the stand-in NVML its process id."""

    def start(self):
        Path(os.environ["STAND_IN_NVML"], "pid").write_text(str(os.getpid()))
        self.ballast = b"x" * (200 << 20)
        time.sleep(0.4)
        return {"device": "cuda"}

    def gpus(self):
        return os.environ["STAND_IN_USES"].split()


WORKER = """
import signal, socket, sys, time
from multiprocessing import shared_memory
signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory, server = shared_memory.SharedMemory(create=True, size=64), socket.create_server(("127.0.0.1", 0))
print(server.getsockname()[1], memory.name, flush=True)
time.sleep(300)
"""


class Troubled(SteadyBackend):
    """Holds what an engine holds: a stubborn worker, a port, shared memory and a temporary file.

    `trouble` strikes at load, or at the third request.
    """

    def __init__(self, step_ms=5.0, trouble="none", notes=None):
        super().__init__(step_ms)
        self.trouble, self.notes, self.count = os.environ.get("STAND_IN_TROUBLE", trouble), notes, 0

    def start(self):
        worker = subprocess.Popen([sys.executable, "-c", WORKER], stdout=subprocess.PIPE, text=True)
        port, memory = worker.stdout.readline().split()
        held = {
            "pids": [os.getpid(), worker.pid],
            "port": int(port),
            "files": [tempfile.mkstemp()[1], f"/dev/shm/{memory}"],
        }
        if self.notes:
            Path(f"{self.notes}.new").write_text(json.dumps(held))
            os.rename(f"{self.notes}.new", self.notes)
        print("the engine's noise, and", os.environ.get("HF_TOKEN"))
        if self.trouble == "slow_load":
            time.sleep(300)
        if self.trouble == "bad_load":
            raise RuntimeError("no kernel image")
        return {}

    def submit(self, id, job):
        self.count += 1
        if self.count == 3 and self.trouble == "hang":
            time.sleep(300)
        if self.count == 3 and self.trouble == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.count == 3 and self.trouble == "oom":
            raise MemoryError("CUDA out of memory")
        super().submit(id, job)


class Noting(SteadyBackend):
    """Appends each prompt to its side's file in the folder `notes`. It dies while `notes/die-SIDE` exists."""

    def __init__(self, step_ms=1.0, notes=None, side="a", ballast_mib=0, claims_gib=None):
        super().__init__(step_ms)
        self.notes, self.side, self.ballast_mib, self.claims_gib = Path(notes), side, ballast_mib, claims_gib
        self.count = 0

    def estimate_footprint(self):
        return records.Footprint(self.claims_gib << 30, 0) if self.claims_gib else super().estimate_footprint()

    def start(self):
        self.ballast = b"x" * (self.ballast_mib << 20)
        return {}

    def submit(self, id, job):
        self.count += 1
        if self.count == 4 and (self.notes / f"die-{self.side}").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        with (self.notes / f"prompts-{self.side}").open("a") as file:
            print(job.prompt, file=file)
        super().submit(id, job)


class Restless(SteadyBackend):
    """With `spins`, a process of its own keeps a core busy. At request number `kills`, it kills the other launch."""

    def __init__(self, step_ms=5.0, spins=False, kills=0):
        super().__init__(step_ms)
        self.spins, self.kills, self.count = spins, kills, 0

    def start(self):
        if self.spins:
            subprocess.Popen([sys.executable, "-c", "while True: pass"])
        return {}

    def submit(self, id, job):
        self.count += 1
        if self.kills and self.count == self.kills:
            for other in started_with("llm_bench.launch.child", psutil.Process().parent().children()):
                if other.pid != os.getpid():
                    other.kill()
            time.sleep(0.3)
        super().submit(id, job)


class Tunable(SteadyBackend):
    """Its steps are shortest at size=6, and it runs out of memory above size=8."""

    def __init__(self, step_ms=5.0, size=1):
        super().__init__(step_ms + 4 * abs(size - 6))
        self.size = size

    def start(self):
        if self.size > 8:
            raise MemoryError("out of memory")
        return {"variable": os.environ.get("OF_HYDRA")}


class SlowToStart(SteadyBackend):
    """A gate gives its first rounds a share of the time that the engines took to load."""

    def start(self):
        time.sleep(2.5)
        return super().start()


class AsItsEnvironment(SteadyBackend):
    """Its speed is that of the interpreter that runs it."""

    def __init__(self, step_ms):
        super().__init__(float(os.environ["STEP_MS"]))
