"""What rounding cannot explain, once it has taken two runs apart."""

import itertools
import math
from collections.abc import Container, Iterator

from samerun.core.report import Finding
from samerun.runs import results
from samerun.runs.pairs import NOISE_FLOOR, Pair
from samerun.traces import summaries
from samerun.traces.records import Summaries, Update

_LEAP = 100
# Rounding can switch one ReLU, which moves a small model's gradients at once, but not by this much.
_LEAST_GRADIENT_LEAP = 0.1
_LASTING_STEPS = 3


def leap(pair: Pair, drift: float) -> Iterator[Finding]:
    """Rounding grows by degrees."""
    limit = max(30 * NOISE_FLOOR.get(pair.a.precision, 0), _LEAP * drift)
    a, b = (
        math.hypot(*(summaries.parse(summary).norm for summary in side.gradients.values())) for side in (pair.a, pair.b)
    )
    if pair.loss_distance > limit:
        what = f"the loss leaps away{results.both_losses(pair)}"
    elif pair.a.scaler == pair.b.scaler and abs(a - b) > max(limit, _LEAST_GRADIENT_LEAP) * max(a, b):
        what = f"the gradients leap away (their norm is {pair.versus(a, b)})"
    else:
        return
    before = f"Until then the runs were within {drift:.2g} of each other, so rounding does not explain it."
    yield pair.finding("unknown", f"At step {pair.step}, {what}. {before}", fix=results.UNSEEN)


def frozen(pair: Pair) -> Iterator[Finding]:
    """For several steps, since rounding may route one batch past an expert."""
    names = pair.a.gradients.keys() ^ pair.b.gradients.keys()
    if names and pair.a.optimizer == pair.b.optimizer:
        own = (at for at in pair.later() if at.a.optimizer == pair.a.optimizer)
        for at in itertools.islice(own, _LASTING_STEPS - 1):
            names &= at.a.gradients.keys() ^ at.b.gradients.keys()
        if not summaries.is_zero(summaries.only(pair.a.gradients | pair.b.gradients, names)):
            yield results.frozen(pair, sorted(names))


def averages(before: Pair, pair: Pair, muted: Container[str]) -> Iterator[Finding]:
    """The weights that no optimizer holds must move in the same steps, and alike if they start from the same values."""

    def loose(update: Update) -> Summaries:
        every = update.weights | update.copies
        return {
            name: every[name]
            for name in every.keys() - pair.runs.held
            if name not in muted and not pair.runs.ignored(name)
        }

    old_a, old_b, a, b = map(loose, (before.a, before.b, pair.a, pair.b))
    shared = [name for name in a if name in old_a and name in old_b and name in b]
    moved = [bool(summaries.differing(summaries.only(old, shared), new)) for old, new in ((old_a, a), (old_b, b))]
    start = {name: old_a[name] for name in shared if summaries.same(old_a[name], old_b[name])}
    # Only from equal trained weights does an average's move depend on its rate alone.
    alike = not summaries.differing(summaries.only(before.a.weights, pair.runs.held), before.b.weights)
    limit = max(results.UPDATE_TOLERANCE, 10 * pair.runs.tolerance)
    if moved[0] != moved[1] or (alike and summaries.change_distance(start, a, b) > limit):
        message = f"After step {before.step}, a copy of the weights moves differently, although the weights agree."
        fix = "It is updated by a counter or setting that the checkpoint lacks. Save that too."
        yield pair.finding(
            "weights", message + results.differing_variables(pair), keys=sorted(summaries.differing(a, b)), fix=fix
        )
