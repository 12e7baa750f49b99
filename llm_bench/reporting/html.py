"""A document as a page: one file that fetches nothing, with its style, Plotly and the data of its charts."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import jinja2

from llm_bench.config.secrets import printable
from llm_bench.errors import RunError
from llm_bench.reporting.charts.parts import Chart
from llm_bench.reporting.document import Document

_MOST_ROWS = 500  # of a list
_TEMPLATES = Path(__file__).with_name("templates")


@functools.cache
def _script() -> tuple[str, str]:
    """With its hash, by which the page allows it and no other. Plotly's Python side is never imported."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise RunError("the page needs Plotly. Run: pip install plotly")
    files = Path(spec.origin).parent / "package_data" / "plotly.min.js", _TEMPLATES / "page.js"
    script = ";\n".join(path.read_text(encoding="utf-8") for path in files)
    return script, base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


@functools.cache
def _templates() -> jinja2.Environment:
    loader = jinja2.FileSystemLoader(_TEMPLATES)
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, finalize=_shown)


def _shown(value: Any) -> Any:
    return printable(value) if type(value) is str else value


def as_html(content: Document) -> str:
    blocks = [*content.blocks, *(block for section in content.sections for block in section.blocks)]
    charts = [block for block in blocks if isinstance(block, Chart)]
    panels = {
        f"{chart.id}-{place}": {"data": panel.data, "layout": panel.layout}
        for chart in charts
        for place, panel in enumerate(chart.panels)
    }
    data = json.dumps(panels, separators=(",", ":")).replace("<", "\\u003c")  # so that no text can end its element
    script, digest = _script()
    template = _templates().get_template("page.html.jinja")
    return template.render(content=content, script=script, script_hash=digest, chart_data=data, most_rows=_MOST_ROWS)
