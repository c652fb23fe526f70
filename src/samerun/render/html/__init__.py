"""A report as one page that works offline.

A check with pictures has a template of its name here, and a module whose `view(report)` lays them out. Both are given
the report as `--json` prints it. Any other check shows its terminal table.
"""

import base64
import functools
import hashlib
import importlib
import importlib.util
from typing import Any

import jinja2
from markupsafe import Markup

from samerun.core import words
from samerun.core.report import Report
from samerun.core.version import VERSION
from samerun.render import parts, terminal
from samerun.render.html import charts
from samerun.render.text import printable


def render(report: Report, *, verbose: bool = False) -> str:
    data = report.to_dict()
    # `repeat`, and `diff` of two traces, have the timeline too.
    name = "resume" if "comparisons" in data else report.check
    view = None
    if parts.own_details(report) and importlib.util.find_spec(f"{__name__}.{name}"):
        view = importlib.import_module(f"{__name__}.{name}").view(data)
    template = _environment().get_template("page.html" if view is None else f"{name}.html")
    return template.render(report=report, data=data, verbose=verbose, **view or {})


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__name__, "")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        finalize=_visible,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style, script = (loader.get_source(environment, name)[0] for name in ("page.css", "page.js"))
    environment.globals.update(
        charts=charts,
        parts=parts,
        words=words,
        terminal_table=terminal.body,
        version=VERSION,
        signature=Markup(parts.SIGNATURE),
        style=Markup(style),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    environment.filters.update(number=charts.number, commas="{:,}".format, zip=zip)
    return environment


def _visible(value: Any) -> Any:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value
