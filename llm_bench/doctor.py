"""`llm-bench doctor`: what this machine can run and measure. It imports no engine."""

from __future__ import annotations

from collections.abc import Iterator

from llm_bench.backends.options import Ability, package_ability
from llm_bench.config.choices import BACKEND
from llm_bench.config.meters import Meters
from llm_bench.host import machine
from llm_bench.meters import cpu, gpu


def _can_run() -> Iterator[Ability]:
    for choice in BACKEND.choices.values():
        yield from choice.options.abilities()
    yield package_ability("scenario.trainer", package="peft", extra="train")
    yield package_ability("hydra/launcher=ray", package="hydra-ray-launcher", extra="ray")
    yield package_ability("hydra/launcher=submitit_slurm", package="hydra-submitit-launcher", extra="slurm")


def _can_measure() -> Iterator[Ability]:
    cards, why = gpu.find_gpus()
    if not cards:
        yield Ability("GPU energy and memory", False, f"{why}. It needs a card and NVIDIA's driver.")
    for card in cards:
        (energy,) = card.energy()
        how = energy.note or "from the energy counter"
        yield Ability(f"GPU {card.index} energy", energy.value is not None, f"{card.name}, {card.uuid}: {how}")
        (memory,) = card.memory()
        yield Ability(f"GPU {card.index} memory", memory.value is not None, memory.note or "measured by NVML")
    rapl, why = cpu.open_rapl(Meters.rapl_dir)
    yield Ability("CPU energy", bool(rapl), "measured by RAPL" if rapl else f"estimated by codecarbon's model: {why}")
    yield Ability("RAM energy", False, "always estimated by codecarbon's model")
    yield Ability("host memory", True, "resident pages of the engine's processes")


def diagnose() -> str:
    hardware = machine.hardware()
    lines = [
        f"{hardware['cpu']}, {hardware['cpu_count']} cores, {hardware['ram_bytes'] / 2**30:.0f} GiB, "
        f"Python {machine.versions()['python']}"
    ]
    for title, abilities in (("Can run", _can_run()), ("Can measure", _can_measure())):
        lines += ["", title]
        for ability in abilities:
            answer = "yes" if ability.works else "no"
            lines.append(f"  {answer:3}  {ability.what:30} {ability.detail}")
    return "\n".join(lines)
