"""Ranks against each other: copies of the weights that should be the same, and have drifted apart."""

from collections.abc import Callable

from samerun.core import words
from samerun.core.report import Finding
from samerun.traces import summaries
from samerun.traces.reader import Ranks, step_numbers

_FIX = (
    "Average the gradients over all ranks before each update: call the DDP wrapper, not its .module, and leave "
    "no_sync() for the last backward pass. If the ranks are meant to differ, leave these weights out with --ignore."
)


def drifted(ranks: Ranks, ignored: Callable[[str], bool]) -> list[Finding]:
    """An error for weights that DDP replicates. A warning for others that were all the same at first."""
    if len(ranks) < 2:
        return []
    (lowest, own), *others = ranks.items()
    alike: dict[tuple[int, str], bool] = {}
    for index, update in enumerate(own):
        trained = summaries.only(update.weights, [name for name in update.after if not ignored(name)])
        for rank, theirs in others:
            if index >= len(theirs):
                continue
            other = theirs[index]
            began = summaries.all_same(trained, summaries.only(other.weights, trained))
            if not alike.setdefault((rank, update.optimizer), began) and not update.replicated:
                continue
            after = summaries.only(update.after, trained)
            if names := summaries.differing(after, other.after):
                step = step_numbers(own)[index]
                message = (
                    f"In step {step}, ranks {lowest} and {rank} drift apart: their copies of "
                    f"{words.count(len(names), 'weight')} differ by about "
                    f"{summaries.distance(after, other.after):.2g} of their size."
                )
                finding = Finding(
                    cause="replica",
                    severity="error" if update.replicated else "warning",
                    message=message,
                    keys=names,
                    step=step,
                    rank=rank,
                    fix=_FIX,
                )
                return [finding]
    return []
