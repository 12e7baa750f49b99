"""What each command prints and writes for results that e44a500 stored.

After a change that is meant, `python -m tests.compatibility.frozen` writes the expected texts again, and their diff
shows it.
"""

import contextlib
import html
import io
import re
import tarfile
import tempfile
from pathlib import Path

from llm_bench.cli import execute
from tests.helpers import DATA

FOLDER = DATA / "frozen"
COMPARISON = "out/comparison.md", "out/comparison.xml", "out/comparison.csv"
# Each command, and the files that it writes.
COMMANDS = {
    "sweep": ("report sweep", "sweep/report.html"),
    "curve": ("report curve", "curve/report.html"),
    "lossy": ("report lossy", "lossy/report.html"),
    "capacity": ("report capacity", "capacity/report.html"),
    "together": ("report before after --output out", "out/report.html"),
    "gate": ("report gate", "gate/report.html"),
    "compare_gate": ("compare gate --by backend.step_ms --output out", *COMPARISON),
    "compare_lossy": ("compare lossy --by backend.base_url --output out", *COMPARISON),
    "compare_baseline": ("compare kept.json after --output out", *COMPARISON),
    "history": ("history nights --output out", "out/changes.csv", "out/history.csv", "out/history.html"),
    "tune": ("report search", "search/tuning.csv", "search/best.yaml", "search/report.html"),
}


def unpack(folder):
    with tarfile.open(FOLDER / "e44a500.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def _words_of_page(page):
    body = re.sub(r"(?s)<(script|style)\b.*?</\1>", "", re.sub("</?(wbr|code)>", "", page))
    lines = re.sub(r"</?(p|tr|h\d|dt|li|figcaption|pre|nav)\b[^>]*>", "\n", " ".join(body.split())).splitlines()
    texts = (" ".join(html.unescape(re.sub(r"<[^>]*>", " ", line)).split()) for line in lines)
    return "".join(f"{text}\n" for text in texts if text)


def _text_of(path):
    """The last digits of a float differ between builds of numpy."""
    text = path.read_text()
    if path.suffix == ".html":
        return _words_of_page(text)
    return re.sub(r"\d+\.\d{4,}", lambda number: f"{float(number[0]):.5g}", text) if path.suffix == ".csv" else text


def output_of(name, folder):
    command, *files = COMMANDS[name]
    with contextlib.chdir(unpack(folder)), contextlib.redirect_stdout(io.StringIO()) as printed:
        status = execute(command.split())
    written = (f"\n==> {file}\n{_text_of(folder / file)}" for file in files)
    return f"$ llm-bench {command}\n{printed.getvalue()}exit status {status}\n{''.join(written)}"


if __name__ == "__main__":
    for name in COMMANDS:
        with tempfile.TemporaryDirectory() as scratch:
            (FOLDER / f"{name}.txt").write_text(output_of(name, Path(scratch)))
