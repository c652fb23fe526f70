"""`diff` on two traces, as `samerun run --record` keeps them. Every diff asks `is_trace`, so the rest loads late."""

import os
from typing import Any

from samerun.core.errors import UsageError
from samerun.core.globs import Patterns
from samerun.core.report import Report
from samerun.probe.plan import MANIFEST


def is_trace(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(path, MANIFEST))


def diff_traces(a: Any, b: Any, ignore: Patterns = ()) -> Report:
    from samerun.checks.repeat.agreement import agreement
    from samerun.traces.reader import read_trace

    for side in (a, b):
        if not is_trace(side):
            name = os.fspath(side) if isinstance(side, str | os.PathLike) else None
            raise UsageError("is not a trace, and a trace can be compared only with another", file=name)
    return agreement("diff", read_trace(a), read_trace(b), ("A", "B"), ignore=ignore)
