"""A document's answer and some tables as JSON, for scripts and trackers."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from llm_bench.reporting.document import Answer, Document, Failures


def as_json(content: Document, fields: Mapping[str, Any]) -> str:
    """A table among the `fields` becomes a list of rows, in which an unknown value is null."""
    sentences = [text for block in content.blocks if isinstance(block, Answer) for text in block.sentences]
    failures = [str(item) for block in content.blocks if isinstance(block, Failures) for item in block.items]
    return json.dumps({"answer": " ".join(sentences), "failures": failures, **fields}, default=_plain, allow_nan=False)


def _plain(value: pd.DataFrame | Path) -> Any:
    return str(value) if isinstance(value, Path) else json.loads(value.to_json(orient="records", double_precision=15))
