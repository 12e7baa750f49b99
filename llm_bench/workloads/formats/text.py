"""Opens a file as text, whatever its compression and encoding."""

from __future__ import annotations

import codecs
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

MAX_LINE = 16 << 20  # characters in one line, or in one JSON record
TOO_LONG = f"longer than the limit of {MAX_LINE >> 20} Mi characters"
_HEAD = 1 << 16
_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
_OTHER_FORMATS = {b"PK\x03\x04": "a zip or Excel file", b"PAR1": "a Parquet file", b"\xd0\xcf\x11\xe0": "an Excel file"}


class FileError(Exception):
    def __init__(self, cause: str, line: int | None = None) -> None:
        super().__init__(cause)
        self.line = line


class Source:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_file():
            raise FileError("is not a regular file")
        self.path = path
        self.suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        self.notes: list[str] = []
        with path.open("rb") as file:
            self._zipped = file.read(2) == b"\x1f\x8b"
        with self._bytes() as file:
            start = file.read(4096)
        if kind := _OTHER_FORMATS.get(start[:4]):
            raise FileError(f"is {kind}. Save it as CSV or JSON Lines.")
        self.encoding = next((name for bom, name in _BOMS if start.startswith(bom)), "")
        if not self.encoding and start.count(0) > len(start) / 4:
            self.encoding = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
        self.encoding = self.encoding or "utf-8-sig"
        if b"\0" in start and self.encoding == "utf-8-sig":
            raise FileError("is not a text file")

    def _bytes(self) -> Any:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")

    def open(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), self.encoding)

    def head(self) -> str:
        with self.open() as file:
            head = file.read(_HEAD)
        if "\0" in head:
            raise FileError(
                "holds NUL characters, so it is damaged or not text", head.partition("\0")[0].count("\n") + 1
            )
        return head

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            number = 0
            while line := file.readline(MAX_LINE + 1):
                number += 1
                if len(line) > MAX_LINE:
                    raise FileError(f"the line is {TOO_LONG}", number)
                yield line

    def as_windows_text(self) -> Source:
        """The same file as Windows-1252, unless parts of it are plainly Unicode: then it is damaged."""
        if self.encoding != "utf-8-sig":
            raise FileError(f"is not valid {self.encoding.upper()} text")
        bad_line, unicode_seen = None, False
        with self._bytes() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), b""), 1):
                text = line.decode(errors="replace")
                bad_line = bad_line or (number if "\ufffd" in text else None)
                unicode_seen = unicode_seen or not text.replace("\ufffd", "").isascii()
                if bad_line and unicode_seen:
                    raise FileError("is not valid UTF-8. Save the file again as UTF-8.", bad_line)
        self.encoding = "cp1252"
        self.notes.append("the file is not UTF-8, and was read as Windows-1252")
        return self
