"""A count in words."""

from __future__ import annotations


def counted(count: float, noun: str, plural: str = "") -> str:
    """`plural` is needed where more than the ending changes, as in "request was" and "requests were"."""
    plural = plural or noun + ("es" if noun.endswith("ch") else "s")
    return f"{count:,.0f} {noun if count == 1 else plural}"
