"""What vLLM needs of a machine, each lack with its remedy.

`make bench` runs this as a script before anything is installed, so it imports only the standard library:
python -I preflight.py cpu|gpu VENV [--detected]
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_GIB = 1 << 30
PINNED_CUDA = 13  # of the torch in constraints/gpu.txt
_OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA
_OLDEST_CARD = {12: 7.0, 13: 7.5}  # as a compute capability
_INSTALL_BYTES = {"cpu": 7 * _GIB, "gpu": 12 * _GIB}
_RUN_DISK_BYTES = 1 * _GIB  # for compile caches and results
_HOST_MEMORY_BYTES = 5 * _GIB  # for one engine at a time. With 8 GiB, the three take turns.
_GPU_MEMORY_BYTES = 4 * _GIB


class Requirement(NamedTuple):
    """If it has not passed, `detail` gives the remedy."""

    what: str
    passed: bool
    detail: str


class Card(NamedTuple):
    name: str
    driver: str
    capability: float | None = None
    free_bytes: int | None = None


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:  # such as [N/A]
        return None


def _ask_nvidia_smi(fields: str, card: str) -> list[str]:
    command = ["nvidia-smi", f"--id={card}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [field.strip() for field in answer.partition("\n")[0].split(",")]


def first_card() -> Card | None:
    """The one that an engine would use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0].strip()
    if visible.startswith("MIG-"):  # nvidia-smi knows only whole cards by their id
        visible = "0"
    fields = _ask_nvidia_smi("name,driver_version,memory.free", visible)
    if len(fields) != 3:
        return None
    name, driver, free_mib = fields[0], fields[1], _number(fields[2])
    capability = _ask_nvidia_smi("compute_cap", visible)  # an old driver refuses this field
    return Card(name, driver, _number("".join(capability)), None if free_mib is None else int(free_mib) << 20)


def _cuda_of_driver_library() -> int:
    """A forward-compatibility package lets an old driver run a newer CUDA. 0 if there is no such library."""
    version = ctypes.c_int(0)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000


def gpu_checks(card: Card | None, cuda: int = PINNED_CUDA) -> Iterator[Requirement]:
    """`cuda` is the major version that torch was built for."""
    needed = _OLDEST_DRIVER.get(cuda, max(_OLDEST_DRIVER.values()))
    remedy = f"CUDA {cuda} needs NVIDIA's driver {needed} or newer. Install it, or use the CPU: make bench FLAVOUR=cpu"
    if card is None:
        yield Requirement("driver", False, f"nvidia-smi shows no GPU. {remedy}")
        return
    is_recent = (_number(card.driver.partition(".")[0]) or 0) >= needed or _cuda_of_driver_library() >= cuda
    yield Requirement("driver", is_recent, card.driver if is_recent else f"it is {card.driver}. {remedy}")
    if card.capability is not None and card.capability < _OLDEST_CARD.get(cuda, 0):
        detail = f"{card.name} has compute capability {card.capability}, and CUDA {cuda} needs {_OLDEST_CARD[cuda]}."
        yield Requirement("GPU", False, f"{detail} Use a newer card, or the CPU: make bench FLAVOUR=cpu")
    if card.free_bytes is not None:
        remedy = "End the processes that nvidia-smi lists, or choose another card with CUDA_VISIBLE_DEVICES."
        yield _room("GPU memory", card.free_bytes, _GPU_MEMORY_BYTES, remedy)


def _room(what: str, free_bytes: int, needed_bytes: int, remedy: str) -> Requirement:
    free = f"{free_bytes / _GIB:.1f} GiB free"
    if free_bytes >= needed_bytes:
        return Requirement(what, True, free)
    return Requirement(what, False, f"{free}, and {needed_bytes / _GIB:.0f} GiB is needed. {remedy}")


def _debian_package(suffix: str) -> str:
    return f"On Debian or Ubuntu: sudo apt install python3.{sys.version_info.minor}-{suffix}"


def compiler_checks(flavour: str) -> Iterator[Requirement]:
    """On a GPU, Triton builds a C extension as the engine starts. On a CPU, torch.compile builds C++."""
    variable, names = ("CC", ["gcc", "clang"]) if flavour == "gpu" else ("CXX", ["g++"])
    chosen = os.environ.get(variable, "").split()[:1]
    found = next(filter(None, map(shutil.which, chosen or names)), None)
    lack = f"{variable}={chosen[0]} is not a program." if chosen else f"there is no {' or '.join(names)}."
    yield Requirement("compiler", bool(found), found or f"{lack} On Debian or Ubuntu: sudo apt install build-essential")
    header = Path(sysconfig.get_paths("posix_prefix")["include"]) / "Python.h"
    lack = f"there is no {header}. {_debian_package('dev')}"
    yield Requirement("Python headers", header.is_file(), str(header) if header.is_file() else lack)


def disk_check(folder: Path, install_bytes: int = 0) -> Requirement:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    remedy = f"Make room in {existing}, or work on another disk."
    return _room("disk", shutil.disk_usage(existing).free, install_bytes + _RUN_DISK_BYTES, remedy)


def memory_check(free_bytes: int) -> Requirement:
    return _room("memory", free_bytes, _HOST_MEMORY_BYTES, "End other programs, or raise the container's limit.")


def _free_memory_bytes() -> int:
    amounts = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free_bytes = int(amounts["MemAvailable:"]) << 10
    with contextlib.suppress(OSError, ValueError):  # a container with no limit says "max"
        return min(free_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free_bytes


def _broken_driver() -> Iterator[Requirement]:
    """make has chosen the CPU because nvidia-smi lists no GPU. If it is installed at all, that is likely a fault."""
    if shutil.which("nvidia-smi"):
        done = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
        said = (done.stdout + done.stderr).strip().partition("\n")[0].rstrip(".")
        remedy = "Reboot or reinstall the driver, or use the CPU: make bench FLAVOUR=cpu"
        yield Requirement("driver", False, f"nvidia-smi lists no GPU, and says: {said or 'nothing'}. {remedy}")


def before_bench(flavour: str, venv: Path, is_detected: bool = False) -> Iterator[Requirement]:
    """`is_detected` says that the user did not choose the flavour."""
    if not (3, 11) <= sys.version_info[:2] <= (3, 13):
        yield Requirement(
            "Python", False, "llm-bench needs 3.11 to 3.13. Name one, as in: make bench PYTHON=python3.12"
        )
        return
    if flavour == "cpu" and is_detected:
        yield from _broken_driver()
    is_installed = (venv / f".installed-{flavour}").exists()
    if not is_installed and importlib.util.find_spec("ensurepip") is None:
        yield Requirement("venv", False, f"this Python cannot make virtual environments. {_debian_package('venv')}")
    if flavour == "gpu":  # on a CPU, the quickstart compiles nothing
        yield from gpu_checks(first_card())
        yield from compiler_checks(flavour)
    yield disk_check(venv, 0 if is_installed else _INSTALL_BYTES[flavour])
    yield memory_check(_free_memory_bytes())


def main() -> None:
    checks = before_bench(sys.argv[1], Path(sys.argv[2]), is_detected="--detected" in sys.argv)
    failed = [check for check in checks if not check.passed]
    if failed:
        lines = [f"  {check.what}: {check.detail}" for check in failed]
        print("This machine is not ready for the benchmark:", *lines, sep="\n", file=sys.stderr)
        print("To go on regardless: make bench PREFLIGHT=no", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
