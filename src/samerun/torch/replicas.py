"""Do the ranks' copies of each tensor still agree?"""

from typing import Any

from samerun.core import words
from samerun.core.globs import Patterns
from samerun.core.report import Finding, Report
from samerun.torch.sums import sum_state

_FIX = "Look for a missing gradient reduction, a seed that differs by rank, or a load that only some ranks made."


def check_replicas(state: Any, *, group: Any = None, only: Patterns = (), ignore: Patterns = ()) -> Report:
    """Name the tensors whose copies differ in any bit, and the ranks that disagree with the rest.

    Takes what `fingerprint` takes. A plain tensor is a copy on every rank of `group` that holds its key; a DTensor's
    shard is one on every rank that holds the same part. Call it on every rank: each gets the same report.
    """
    sums = sum_state(state, group, only, ignore)
    by_ranks: dict[tuple[int, ...], list[str]] = {}
    for key, ranks in sums.drifted.items():
        by_ranks.setdefault(tuple(ranks), []).append(key)
    findings = [
        Finding(
            cause="replica",
            message=f"The copy of {words.some(list(words.fold(keys)))} on rank "
            f"{words.some([str(rank) for rank in ranks], 8)} differs from the one that the other ranks hold.",
            keys=keys,
            rank=ranks[0],
            fix=_FIX,
            details={"ranks": list(ranks)},
        )
        for ranks, keys in by_ranks.items()
    ]
    if not sums.replicated:
        return Report(check="replicas", summary="No tensor has more than one copy, so there is nothing to compare.")
    compared = words.count(sums.replicated, "replicated tensor")
    alone = sums.tensors - sums.replicated
    return Report(
        check="replicas",
        summary=f"Copies differ in {len(sums.drifted):,} of {compared}."
        if findings
        else f"All copies of {compared} agree.",
        findings=findings,
        covered=[f"every bit of {compared}"],
        not_covered=["plain values", *[f"{words.count(alone, 'tensor')} with one copy"] * bool(alone)],
    )
