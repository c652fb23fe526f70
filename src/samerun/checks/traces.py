"""`diff` on two traces, as `samerun run --record` keeps them. Every diff asks `is_trace`, so the rest loads late."""

import os
from typing import Any

from samerun.checkpoints import Options
from samerun.core.errors import UsageError
from samerun.core.report import Report
from samerun.probe.plan import MANIFEST

_FOR_CHECKPOINTS = ("atol", "only", "tensors_only", "rename", "a_root", "b_root", "norm")


def is_trace(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and os.path.isfile(os.path.join(path, MANIFEST))


def diff_traces(a: Any, b: Any, options: Options) -> Report:
    from samerun.checks.repeat.agreement import agreement
    from samerun.traces.reader import read_trace

    for side in (a, b):
        if not is_trace(side):
            name = os.fspath(side) if isinstance(side, str | os.PathLike) else None
            raise UsageError("is not a trace, and a trace can be compared only with another", file=name)
    for option in _FOR_CHECKPOINTS:
        if getattr(options, option) != getattr(Options(), option):
            flag = f"--{option.replace('_', '-')}"
            raise UsageError(f"{flag} does not apply to traces", fix="Of the options, --rtol and --ignore do.")
    return agreement("diff", read_trace(a), read_trace(b), ("A", "B"), ignore=options.ignore, rtol=options.rtol)
