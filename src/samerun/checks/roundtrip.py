"""Do save and load keep the state, across layouts?"""

import os
from collections.abc import Iterable

from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import Report, check
from samerun.roundtrip.layouts import parse_layouts
from samerun.roundtrip.run import run_case


@check
def roundtrip(
    case: str | os.PathLike[str],
    *,
    save: str | Iterable[str] = (),
    load: str | Iterable[str] = (),
    steps: int = 3,
    timeout: float = 120,
    ignore: Patterns = (),
) -> Report:
    """Train and save in each `save` layout, load in each `load` layout, and compare with the live state at the save.

    `case` is a Python file that defines `build(mesh)` and `step(state)`, and may define `save(state, path)` and
    `load(state, path)`. A layout is a string such as "dp=2,tp=2". `timeout` is in seconds, for each call of these.
    """
    return run_case(None, case, parse_layouts(save), parse_layouts(load), steps, timeout, as_tuple(ignore))
