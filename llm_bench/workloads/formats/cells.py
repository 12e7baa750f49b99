"""A record's values, where a table or a data frame has written a list or an object as text."""

from __future__ import annotations

import ast
import json
import re
import warnings
from typing import Any

_WHOLE_NUMBERS = re.compile(r"\[?\s*\d+(?:[\s,;|]+\d+)*\s*\]?")  # also as NumPy prints them, with no commas
_LIST_OF_TEXTS_OR_OBJECTS = re.compile(r"""\[\s*(\{\s*)?['"].*['"}]\s*\]""", re.DOTALL)


def looks_like_list(cell: str) -> bool:
    """A text such as "[INST] Hello" or "[1] See above" does not."""
    text = cell.strip()
    if not (text.startswith("[") and text.endswith("]")):
        return False
    return bool(_WHOLE_NUMBERS.fullmatch(text) or _LIST_OF_TEXTS_OR_OBJECTS.fullmatch(text))


def structured(cell: Any) -> Any:
    """The list or object that a text spells in JSON or as Python prints it. Any other cell is returned as it is."""
    if not isinstance(cell, str) or not cell.lstrip().startswith(("[", "{")):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        pass
    if re.search(r"""['"]\s+['"]""", cell):  # Python would join the texts of NumPy's ['a' 'b'] into one.
        return cell
    try:
        with warnings.catch_warnings(action="ignore"):
            return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell


def structured_ids(cell: Any) -> Any:
    if isinstance(cell, str) and _WHOLE_NUMBERS.fullmatch(cell.strip()):
        return [int(digits) for digits in re.findall(r"\d+", cell)]
    return structured(cell)


def is_list_of(value: Any, kind: type | tuple[type, ...]) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def is_absent(value: Any) -> bool:
    """Data frames write null or NaN for a key that a record lacks."""
    return value is None or (isinstance(value, float) and value != value)
