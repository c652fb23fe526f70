"""Do these hold the same state? If not, what happened to it?"""

import functools
from collections.abc import Mapping
from concurrent.futures import Executor
from typing import Any

from samerun.checkpoints import Comparison, Options, compare
from samerun.checkpoints.keys import Entry
from samerun.checkpoints.layers import layer_totals, total
from samerun.checks import traces
from samerun.checks.opening import described, open_usable
from samerun.core import words
from samerun.core.checkpoint import Checkpoint
from samerun.core.cluster import executor_for
from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import BLOCKING_CAUSES, Report, check


@check
def diff(
    a: Any,
    b: Any,
    *,
    rtol: float = 0.0,
    atol: float = 0.0,
    only: Patterns = (),
    ignore: Patterns = (),
    tensors_only: bool = False,
    rename: Patterns | Mapping[str, str] = (),
    a_root: str | None = None,
    b_root: str | None = None,
    norm: float | str | None = None,
    maps: bool = False,
    dask: str | None = None,
    executor: Executor | None = None,
) -> Report:
    """Compare two checkpoints, each a path, a URL or a state in memory; or two traces.

    `maps` adds to each differing tensor a coarse map of where its mismatches lie, which takes another reading.
    """
    options = Options(
        rtol=rtol or 0.0,
        atol=atol or 0.0,
        only=as_tuple(only),
        ignore=as_tuple(ignore),
        tensors_only=tensors_only,
        rename=tuple(map("=".join, rename.items())) if isinstance(rename, Mapping) else as_tuple(rename),
        a_root=a_root,
        b_root=b_root,
        norm=None if norm is None else float(norm),
        maps=maps,
    )
    if traces.is_trace(a) or traces.is_trace(b):
        return traces.diff_traces(a, b, options)
    sides = open_usable(a), open_usable(b)
    with executor_for(dask, executor) as pool:
        return _report(compare(*sides, options, pool, functools.partial(_lookalikes, sides)), sides, options)


def _lookalikes(sides: tuple[Checkpoint, Checkpoint], a: list[Entry], b: list[Entry]) -> list[tuple[str, str]]:
    from samerun.matching.renames import lookalikes  # most comparisons need none of it

    return lookalikes((sides[0].source, sides[1].source), a, b)


def _report(found: Comparison, sides: tuple[Checkpoint, Checkpoint], options: Options) -> Report:
    report = Report(
        check="diff",
        summary="",
        findings=found.findings,
        covered=_covered(found, options),
        not_covered=_not_covered(found, sides, options),
        details={
            "a": described(sides[0]),
            "b": described(sides[1]),
            "tensors": found.tensors,
            "values": found.values,
            "equal": found.equal,
            "layers": layer_totals(found.tensors, found.equal),
            "total": total(found.tensors, len(found.equal)),
        },
    )
    if report.verdict == "inconclusive":
        report.summary = next(finding.message for finding in found.findings if finding.cause in BLOCKING_CAUSES)
        if not found.equal:
            report.covered = []
    else:
        report.summary = _what_differs(found) if report.verdict == "fail" else _how_equal(found, options)
    return report


def _how_equal(found: Comparison, options: Options) -> str:
    counted = words.count(len(found.equal), "tensor")
    if found.values_compared:
        counted += f" and {words.count(found.values_compared, 'plain value')}"
    if not options.tolerant:
        return f"the same, bit for bit: {counted}"
    text = f"the same within the tolerance: {counted}; no element is off by more than {found.largest_tolerated:.3g}"
    # A tolerance that is meant for weights may be larger than a learning rate.
    return text + (f"; it also excuses {words.some(found.values_tolerated)}" if found.values_tolerated else "")


def _what_differs(found: Comparison) -> str:
    compared, differing = len(found.equal) + len(found.tensors), len(found.tensors)
    if differing:
        verb = "differs" if differing == 1 else "differ"
        parts = [f"{differing:,} of {words.count(compared, 'tensor')} {verb}"]
    else:
        parts = [f"{words.count(compared, 'tensor')} equal" if compared else "no tensors in common"]
    if found.values:
        parts.append(words.count(len(found.values), "plain value differs", "plain values differ"))
    states = {"renamed": "renamed", "only_a": "only in A", "only_b": "only in B"}
    for finding in found.findings:
        if finding.cause in states and finding.severity == "error":
            parts.append(f"{words.count(len(finding.keys), 'key')} {states[finding.cause]}")
    causes = {finding.cause for finding in found.findings}
    shares_no_key = not compared or "renamed" in causes
    if shares_no_key and ({"only_a", "only_b"} <= causes or "transposed" in causes):
        parts.append("if B was converted from A, use samerun match")
    return "; ".join(parts)


def _covered(found: Comparison, options: Options) -> list[str]:
    covered = []
    tensors = len(found.equal) + len(found.tensors)
    if tensors:
        how = f"within rtol {options.rtol:g} and atol {options.atol:g}" if options.tolerant else "every byte"
        covered.append(f"{words.count(tensors, 'tensor')} ({words.size(found.nbytes)}), {how}")
    if found.values_compared:
        covered.append(words.count(found.values_compared, "plain value"))
    return covered


def _not_covered(found: Comparison, sides: tuple[Checkpoint, Checkpoint], options: Options) -> list[str]:
    left = []
    if options.tensors_only and any(side.values for side in sides):
        left.append("plain values (--tensors-only)")
    if found.left_out:
        given = " and ".join(flag for flag, used in (("--only", options.only), ("--ignore", options.ignore)) if used)
        left.append(f"{words.count(found.left_out, 'key')} ({given})")
    for name, side, root in zip(options.names, sides, (options.a_root, options.b_root), strict=True):
        if root:
            left.append(f"{name} outside {root}")
        if side.unread:
            left.append(f"{words.count(len(side.unread), 'file')} of {name}, not read: {words.some(list(side.unread))}")
    return left
