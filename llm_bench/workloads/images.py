"""Images as requests carry them, in data URLs: made up from a seed, or read from a file."""

from __future__ import annotations

import base64
import io
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from llm_bench.errors import UsageError

MOST_IMAGES = 1000  # in one prompt
USUAL_SIDE = 512
_LONGEST_SIDE = 8192
_GRAIN = 8  # pixels. Noise this coarse compresses about as well as a photograph does, and finer noise does not.
_JPEG_QUALITY = 85


class BadImage(Exception):
    """Its text follows the image's name."""


class ImageSize(NamedTuple):
    width: int
    height: int

    @classmethod
    def of(cls, option: int | str | list[int]) -> ImageSize:
        """From the side of a square, from WIDTHxHEIGHT, or from both in a list."""
        text = "x".join(map(str, option)) if isinstance(option, list) else str(option)
        match = re.fullmatch(r"([0-9]{1,5})(?:x([0-9]{1,5}))?", text)
        size = cls(int(match[1]), int(match[2] or match[1])) if match else cls(0, 0)
        if not 1 <= min(size) <= max(size) <= _LONGEST_SIDE:
            raise UsageError(
                f"bad value workload.image_size={option}: expected pixels, as in 512 or 640x480, up to {_LONGEST_SIDE}"
            )
        return size


def image_part(url: str) -> dict[str, Any]:
    """A part of a message's content."""
    return {"type": "image_url", "image_url": {"url": url}}


def made_up(seed: int, size: ImageSize) -> str:
    from PIL import Image

    shape = (size.height // _GRAIN + 2, size.width // _GRAIN + 2, 3)
    noise = Image.fromarray(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))
    data = io.BytesIO()
    noise.resize(size, Image.Resampling.BILINEAR).save(data, "JPEG", quality=_JPEG_QUALITY)
    return data_url(data.getvalue())


def data_url(data: bytes) -> str:
    return f"data:{_media_type(io.BytesIO(data))};base64,{base64.b64encode(data).decode()}"


def loaded(source: str) -> str:
    """`source` is a data URL or a path."""
    if source.startswith("data:"):
        return source
    try:
        return data_url(Path(source).read_bytes())
    except (OSError, BadImage):
        raise UsageError(f"the image {source} can no longer be read") from None


def marked(url: str, mark: str) -> str:
    """The same picture in other bytes. A decoder stops at the picture's end, but vLLM's caches hash the whole file."""
    head, _, text = url.partition(",")
    return f"{head},{text[:-4]}{base64.b64encode(base64.b64decode(text[-4:]) + mark.encode()).decode()}"


def check(source: str) -> None:
    """Raises BadImage."""
    if source.startswith("data:"):
        head, _, text = source.partition(",")
        try:
            data = base64.b64decode(text, validate=True) if head.endswith(";base64") else b""
        except ValueError:
            data = b""
        if not data:
            raise BadImage("is not a data URL in Base64")
        _media_type(io.BytesIO(data), whole=True)
        return
    try:
        if not Path(source).is_file():
            raise BadImage("does not exist")
        with Path(source).open("rb") as file:
            _media_type(file, whole=True)
    except OSError as error:
        raise BadImage(f"cannot be read: {error.strerror}") from None


def _media_type(file: Any, whole: bool = False) -> str:
    """Only with `whole` does it read beyond the header."""
    from PIL import Image

    try:
        with Image.open(file) as image:
            if whole:
                image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
                image.load()
            return Image.MIME.get(image.format or "", "image/png")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        raise BadImage("is not an image that can be opened") from None
