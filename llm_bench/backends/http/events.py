"""Reads server-sent events from bytes that may be cut anywhere."""

from __future__ import annotations

MAX_EVENT_BYTES = 64 << 20
_BOM = b"\xef\xbb\xbf"


class EventReader:
    __slots__ = ("_after_cr", "_data", "_fresh", "_partial", "_size")

    def __init__(self) -> None:
        self._partial = bytearray()
        self._data: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self._fresh = True

    def feed(self, piece: bytes) -> list[bytes]:
        """The data of each event that `piece` completes."""
        # Nearly every piece is one whole event.
        if (
            piece[:6] == b"data: "
            and piece.find(b"\n") == len(piece) - 2
            and piece[-1] == 10
            and not (self._partial or self._data or b"\r" in piece)
        ):
            self._after_cr = self._fresh = False
            return [piece[6:-2]]
        if self._after_cr and piece[:1] == b"\n":
            piece, self._after_cr = piece[1:], False
        if not piece:
            return []
        self._after_cr = piece[-1] == 13
        events = []
        for line in piece.splitlines(keepends=True):
            self._partial += line
            if len(self._partial) + self._size > MAX_EVENT_BYTES:
                raise ValueError(f"an event is larger than {MAX_EVENT_BYTES >> 20} MiB")
            if line[-1] not in b"\r\n":
                break
            line = bytes(self._partial).rstrip(b"\r\n")
            self._partial.clear()
            if self._fresh:
                line, self._fresh = line.removeprefix(_BOM), False
            if line.startswith(b"data:"):
                self._data.append(line[5:].removeprefix(b" "))
                self._size += len(line)
            elif not line and self._data:
                events.append(b"\n".join(self._data))
                self._data, self._size = [], 0
        return events
