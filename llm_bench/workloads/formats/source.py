"""Opens a file as text, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

import chardet

from llm_bench.workloads.formats.rows import FileError

MAX_LINE_CHARS = 16 << 20  # in one line, or in one JSON record
TOO_LONG = f"longer than the limit of {MAX_LINE_CHARS >> 20} Mi characters"
_HEAD_CHARS = 1 << 16
_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 14, 200
_GZIP_MAGIC = b"\x1f\x8b"
_UTF_8 = "utf-8-sig"  # with or without a byte order mark


class Source:
    def __init__(self, path: Path, encoding: str | None) -> None:
        if path.exists() and not path.is_file():
            raise FileError("is not a regular file")
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        with path.open("rb") as file:
            self._zipped = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
        found = encoding or chardet.detect(self._sample(), encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
        self.is_utf_8 = not found or codecs.lookup(found).name in ("ascii", "utf-8", _UTF_8)
        self.encoding = _UTF_8 if self.is_utf_8 else str(found)

    def _open_bytes(self) -> gzip.GzipFile | io.BufferedReader:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")

    def _sample(self) -> bytes:
        """Only the lines beyond ASCII tell anything, and they may come late. UTF-16 cannot be cut into lines yet."""
        with self._open_bytes() as file:
            if b"\0" in (start := file.read(_SAMPLE_BYTES)):
                return start
            file.seek(0)
            lines = itertools.filterfalse(bytes.isascii, iter(partial(file.readline, _SAMPLE_BYTES), b""))
            return b"".join(itertools.islice(lines, _SAMPLE_LINES))

    def open(self, errors: str = "strict") -> IO[str]:
        return io.TextIOWrapper(self._open_bytes(), self.encoding, errors)

    def head(self) -> str:
        """Enough of the text to tell its format."""
        with self.open("replace") as file:
            head = file.read(_HEAD_CHARS).removeprefix("\ufeff")
        if head.startswith("PK\x03\x04") or "\0" in head:
            raise FileError(
                "is damaged or not text. If it is a zip or Excel file, save it as CSV or JSON Lines.",
                head.partition("\0")[0].count("\n") + 1,
            )
        return head

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            line = 0
            while text := file.readline(MAX_LINE_CHARS + 1):
                line += 1
                if len(text) > MAX_LINE_CHARS:
                    raise FileError(f"the line is {TOO_LONG}", line)
                yield text.removeprefix("\ufeff")

    def undecodable(self) -> FileError:
        with self.open("replace") as file:
            line = next((line for line, text in enumerate(file, 1) if "\N{REPLACEMENT CHARACTER}" in text), None)
        name = "UTF-8" if self.is_utf_8 else self.encoding
        return FileError(f"is not valid {name}. Save the file again as UTF-8, or set workload.encoding.", line)
