"""`llm-bench doctor`: what this machine can run and measure. It imports no engine."""

from __future__ import annotations

import resource
from collections.abc import Iterator

from llm_bench.backends.vllm.compat import version_warning
from llm_bench.host import machine
from llm_bench.meters import cpu, gpu
from llm_bench.meters.options import Meters

Line = tuple[str, bool, str]


def _runs() -> Iterator[Line]:
    vllm, visible = machine.vllm_version(), machine.visible_gpus()
    yield "backend=openai", True, f"up to {resource.getrlimit(resource.RLIMIT_NOFILE)[1]} open connections"
    if vllm is None:
        yield "backend=vllm", False, "pip install 'llm-bench[vllm]' for a GPU; `make install` in a checkout for a CPU"
    else:
        on_cpu = vllm.endswith("+cpu")
        where = "the CPU" if on_cpu else f"{len(visible)} visible GPU(s)"
        yield "backend=vllm", on_cpu or bool(visible), f"vLLM {vllm} on {where}. {version_warning(vllm) or ''}".strip()
        yield "backend.device=simulated", True, "needs no GPU"
        sleeps = bool(visible) and not on_cpu
        yield "scenario=sleep", sleeps, "levels 1 and 2" if sleeps else "needs an NVIDIA GPU and the official vLLM"
    for what, package, extra in (
        ("backend=transformers", "torch", "transformers"),
        ("scenario.trainer", "peft", "train"),
        ("hydra/launcher=ray", "hydra-ray-launcher", "ray"),
        ("hydra/launcher=submitit_slurm", "hydra-submitit-launcher", "slurm"),
    ):
        version = machine.version(package)
        yield what, bool(version), f"{package} {version}" if version else f"pip install 'llm-bench[{extra}]'"


def _measures() -> Iterator[Line]:
    cards, why = gpu.find_gpus()
    if not cards:
        yield "GPU energy and memory", False, f"{why}. It needs a card and NVIDIA's driver."
    for card in cards:
        (energy,), (memory,) = card.energy(), card.memory()
        how = energy.note or "from the energy counter"
        yield f"GPU {card.index} energy", energy.value is not None, f"{card.name}, {card.uuid}: {how}"
        yield f"GPU {card.index} memory", memory.value is not None, memory.note or "measured by NVML"
    rapl, why = cpu.open_rapl(Meters.rapl_dir)
    yield "CPU energy", bool(rapl), "measured by RAPL" if rapl else f"estimated by codecarbon's model: {why}"
    yield "RAM energy", False, "always estimated by codecarbon's model"
    yield "host memory", True, "resident pages of the engine's processes"


def diagnose() -> str:
    hardware = machine.hardware()
    out = [
        f"{hardware['cpu']}, {hardware['cpu_count']} cores, {hardware['ram_bytes'] / 2**30:.0f} GiB, "
        f"Python {machine.versions()['python']}"
    ]
    for title, lines in (("Can run", _runs()), ("Can measure", _measures())):
        out += ["", title, *(f"  {'yes' if works else 'no ':3}  {what:30} {detail}" for what, works, detail in lines)]
    return "\n".join(out)
