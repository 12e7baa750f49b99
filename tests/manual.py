"""The examples of the manual, taken from its own text."""

import re

from tests.helpers import ROOT


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.DOTALL | re.MULTILINE)


def python_with(page, words):
    """The page's one Python example that has these words."""
    (code,) = (block for block in blocks(page, "python") if words in block)
    return code
