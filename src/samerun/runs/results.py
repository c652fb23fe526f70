"""A step's loss, gradients and update, once all that went into it is known to be the same."""

import re
from collections.abc import Iterator

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs import batches
from samerun.runs.pairs import Pair
from samerun.traces import summaries

UNSEEN = "Look for a plain variable or attribute that the loss depends on, and save it too."
_BOOKKEEPING = re.compile(r"start|resum|time|elapsed|loss|^t\d?$|^_?[ijkn]?$|pid|port|^args\.", re.IGNORECASE)
UPDATE_TOLERANCE = 0.01


def forward(pair: Pair) -> Iterator[Finding]:
    limit = max(
        [pair.runs.tolerance, *(2 * summaries.coarsest(x.outputs) for x, _ in pair.calls if not pair.runs.repeats)]
    )
    modules = [[call.module for call in update.calls] for update in (pair.a, pair.b)]
    if pair.forward_distance <= limit and (modules[0] == modules[1] or pair.forward_same or pair.is_first):
        return
    call = next((x for x, y in pair.calls if pair.output_distance(x, y) > limit), None)
    what = f"the output of {call.module} differs" if call else "the loss differs"
    yield _unknown(pair, f"{what}{both_losses(pair)}")


def carried(pair: Pair) -> Iterator[Finding]:
    """An input that the step before computed, such as a recurrent state."""
    for x, y in pair.calls[:1] if pair.is_first else ():
        for name in batches.carried_inputs(pair.timeline, pair.index, x.inputs):
            if not summaries.same(x.inputs[name], y.inputs.get(name)):
                message = f"At step {pair.step}, input `{name}` of {x.module} differs: it comes from the step before."
                yield pair.finding("unknown", message, fix="Save the state that one step hands to the next.")


def gradients(pair: Pair) -> Iterator[Finding]:
    a, b, runs = pair.a, pair.b, pair.runs
    if list(a.after) == list(b.after) and (names := sorted(a.gradients.keys() ^ b.gradients.keys())):
        one_sided = summaries.only(a.gradients | b.gradients, names)
        if not summaries.is_zero(one_sided) or (not pair.results_same and summaries.differing(a.after, b.after)):
            yield frozen(pair, names)
            return
    if pair.gradient_distance <= max(runs.tolerance, 4 * summaries.coarsest(a.gradients)):
        return
    names = summaries.differing(a.gradients, b.gradients)
    size = f"the gradients differ by about {pair.gradient_distance:.2g} of their size"
    if a.backwards != b.backwards:
        message = f"In step {pair.step}, the count of backward passes is {pair.versus(a.backwards, b.backwards)}."
        fix = "Save only right after an update, and restore the count of accumulated batches."
        yield pair.finding("gradients", message, keys=names, fix=fix)
    elif a.carried is not None and b.carried is not None and _nonzero(a.carried) != _nonzero(b.carried):
        sides = ["gradients left over" if _nonzero(side) else "none" for side in (a.carried, b.carried)]
        message = f"Step {pair.step} begins with {pair.versus(*sides)}, so {size}."
        fix = "Zero the gradients before each step's first backward pass, or save and load each weight's .grad."
        yield pair.finding("gradients", message, keys=names, fix=fix)
    elif runs.restart:
        yield _unknown(pair, size + ", from the same loss" * bool(a.losses), names)
    else:
        same_loss = "the loss is the same, but " * bool(a.losses)
        yield pair.finding("gradients", f"At step {pair.step}, {same_loss}{size}.", keys=names)


def frozen(pair: Pair, names: list[str]) -> Finding:
    sides = ["a gradient" if names[0] in side.gradients else "none" for side in (pair.a, pair.b)]
    fix = "Freeze and unfreeze by the restored step: requires_grad is in no state_dict."
    return pair.finding(
        "gradients", f"At step {pair.step}, `{names[0]}` has {pair.versus(*sides)}.", keys=names, fix=fix
    )


def accumulation(pair: Pair) -> Iterator[Finding]:
    """For a checkpoint that was saved between two of a step's backward passes."""
    if not 0 < pair.runs.pending < pair.a.backwards:
        return
    if pair.gradient_distance > pair.runs.tolerance and not _nonzero(pair.b.carried or {}):
        passes = words.count(pair.runs.pending, "backward pass", "backward passes")
        message = f"The checkpoint was saved {passes} into step {pair.step}, and the restart lacks those gradients."
        yield pair.finding(
            "gradients", message, fix="Save only right after an update, or save each weight's .grad too."
        )


def update(pair: Pair) -> Iterator[Finding]:
    a, b = pair.a, pair.b
    if not (names := summaries.differing(a.after, b.after)):
        return
    gap = summaries.change_distance(a.weights, a.after, b.after)
    if summaries.all_same(a.gradients, b.gradients):
        wrong = pair.runs.repeats or summaries.distance(a.after, b.after) > pair.runs.tolerance
    else:
        wrong = False
    if wrong or gap > max(UPDATE_TOLERANCE, 10 * pair.runs.tolerance):
        message = f"At step {pair.step}, the gradients and the optimizer's visible state agree, but its update differs."
        fix = "The optimizer keeps something outside its state and param_groups, such as a counter. Save that too."
        yield pair.finding("optimizer", message, keys=names, fix=fix)


def _nonzero(found: dict[str, str]) -> bool:
    return any(summaries.parse(summary).norm != 0 for summary in found.values())


def both_losses(pair: Pair) -> str:
    a, b = pair.losses
    values = [summaries.scalar(side[name]) for name in summaries.differing(a, b)[-1:] for side in (a, b)]
    return f" (the loss is {pair.versus(*values)})" if values and None not in values else ""


def _unknown(pair: Pair, what: str, keys: list[str] | None = None) -> Finding:
    message = f"At step {pair.step}, all the state that was seen is the same, yet {what}.{differing_variables(pair)}"
    return pair.finding("unknown", message, keys=keys or (), fix=UNSEEN)


def differing_variables(pair: Pair) -> str:
    """A sentence to append, which may name the counter or setting that was lost."""
    opening = pair.runs.pair(pair.rank, pair.runs.offset) or pair
    a, b = opening.a.numbers, opening.b.numbers
    names = [name for name in a if name in b and _short(a[name]) != _short(b[name]) and not _BOOKKEEPING.search(name)]
    shown = [f"`{name}` ({_short(b[name])}, not {_short(a[name])})" for name in names]
    return f" Variables that differ at step {opening.step}: {words.some(shown, 4)}." if shown else ""


def _short(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
