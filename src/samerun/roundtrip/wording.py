"""Findings that name keys and ranks."""

from collections.abc import Collection, Iterable
from typing import Literal

from samerun.core import words
from samerun.core.checkpoint import KeyPath, join_key
from samerun.core.report import Finding
from samerun.launch.ranks import Failure

_FAILED = {"raised": "raised", "died": "died with", "hung": "hung:"}
_STAGES = {
    "start": "Importing the case",
    "record": "Reading the live state",
    "save": "save()",
    "load": "load()",
    "build": "build()",
}
_FIXES = {
    "hung": "If it is only slow, raise --timeout.",
    "build": "If the case does not support this layout, raise NotImplementedError in build().",
}


def keys_of(paths: Iterable[KeyPath]) -> list[str]:
    return list(dict.fromkeys(map(join_key, paths)))


def named(paths: Collection[KeyPath]) -> str:
    first, *rest = keys_of(paths)
    return f"{first} and {words.count(len(rest), 'more key')}" if rest else first


def finding(
    cause: str,
    message: str,
    paths: Iterable[KeyPath],
    *,
    ranks: Iterable[int] = (),
    fix: str | None = None,
    severity: Literal["error", "warning"] = "error",
    at_fault: str | None = None,
) -> Finding:
    ranks = sorted(set(ranks))
    return Finding(
        cause=cause,
        severity=severity,
        message=message,
        keys=keys_of(paths),
        rank=ranks[0] if ranks else None,
        fix=fix,
        details={"ranks": ranks or None, "at_fault": at_fault},
    )


def failure_finding(failure: Failure, after: str) -> Finding:
    """`after` is the call under test, "save" or "load". A failure before that call only blocks the check."""
    other_stage = f"The step after the {after}" if failure.stage == "next step" else "step()"
    subject = _STAGES.get(failure.stage, other_stage)
    under_test = failure.stage in (after, "next step")
    return Finding(
        cause=failure.kind if under_test else "unchecked",
        severity="error" if under_test else "warning",
        message=f"{subject} {_FAILED[failure.kind]} {failure.reason.rstrip('.')}.",
        rank=failure.ranks[0],
        fix=_FIXES.get(failure.kind) or _FIXES.get(failure.stage),
        details={"ranks": failure.ranks, "stage": failure.stage, "log": failure.traceback},
    )
