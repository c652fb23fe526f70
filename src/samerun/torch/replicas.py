"""Do the ranks' copies of each tensor still agree?"""

from typing import Any

from samerun.core import words
from samerun.core.globs import Patterns, as_tuple
from samerun.core.report import Finding, Report, blocked
from samerun.torch.sums import sum_state

_FIX = "Look for a missing gradient reduction, a seed that differs by rank, or a load that only some ranks made."


def check_replicas(state: Any, *, group: Any = None, only: Patterns = (), ignore: Patterns = ()) -> Report:
    """Name the tensors whose copies differ in any bit, and the ranks that disagree with the rest.

    Takes what `fingerprint` takes. A plain tensor is a copy on every rank of `group` that holds its key; a DTensor's
    shard is one on every rank that holds the same part. Call it on every rank: each gets the same report.
    """
    only, ignore = as_tuple(only), as_tuple(ignore)
    sums = sum_state(state, group, only, ignore)
    by_ranks: dict[tuple[int, ...], list[str]] = {}
    for key, ranks in sums.drifted.items():
        by_ranks.setdefault(tuple(ranks), []).append(key)
    findings = [_drift_finding(keys, ranks) for ranks, keys in by_ranks.items()]
    findings += [blocked(f"No tensor matches {pattern!r}.", cause="usage") for pattern in sums.unmatched]
    compared = words.count(sums.replicated, "replicated tensor")
    alone = sums.tensors - sums.replicated
    if sums.drifted:
        summary = f"Copies differ in {len(sums.drifted):,} of {compared}."
    elif sums.unmatched:
        summary = findings[0].message
    elif sums.replicated:
        summary = f"All copies of {compared} agree."
    else:
        summary = "No tensor has more than one copy, so there is nothing to compare."
    left_out = {
        "plain values": True,
        f"{words.count(alone, 'tensor')} with one copy": alone,
        f"keys that do not match {', '.join(only)}": only,
        f"keys that match {', '.join(ignore)}": ignore,
    }
    return Report(
        check="replicas",
        summary=summary,
        findings=findings,
        covered=[f"every bit of {compared}"] if sums.replicated else [],
        not_covered=[what for what, applies in left_out.items() if applies],
    )


def _drift_finding(keys: list[str], ranks: tuple[int, ...]) -> Finding:
    tensors = words.some(list(words.fold(keys)))
    where = words.some([str(rank) for rank in ranks], 8)
    message = f"The copy of {tensors} on rank {where} differs from the one that the other ranks hold."
    return Finding(cause="replica", message=message, keys=keys, rank=ranks[0], fix=_FIX, details={"ranks": list(ranks)})
