"""A step's loss, gradients and update, where all that was seen to go into it is the same."""

from samerun.core import words
from samerun.core.report import Finding
from samerun.runs.differences import Difference
from samerun.runs.pairs import UpdatePair
from samerun.traces import summaries

_UNSEEN = "Look for state that the step depends on, such as a library's or a file's, and save it too."


def forward(found: Difference) -> Finding:
    pair = found.pair
    a, b = pair.losses
    values = [summaries.scalar(side[name]) for name in summaries.differing(a, b)[-1:] for side in (a, b)]
    losses = f" (the loss is {pair.versus(*values)})" if values and None not in values else ""
    if found.drift is not None:
        return _leap(pair, f"the loss leaps away{losses}", found.drift)
    return _unexplained(pair, f"the output of {found.names[0]} differs" if found.names else "the loss differs", losses)


def gradients(found: Difference) -> Finding:
    pair, names = found.pair, found.names
    a, b, pending = pair.a, pair.b, pair.runs.pending
    if found.drift is not None:
        norms = pair.versus(summaries.total_norm(a.gradients), summaries.total_norm(b.gradients))
        return _leap(pair, f"the gradients leap away (their norm is {norms})", found.drift)
    size = f"the gradients differ by about {pair.gradient_distance:.2g} of their size"
    if not pair.runs.restart:
        return pair.finding(
            f"At step {pair.step}, {'the loss is the same, but ' if a.losses else ''}{size}.", keys=names
        )
    if not pair.other_accumulation:
        return _unexplained(pair, size, ", from the same loss" if a.losses else "")
    if pair.is_first and 0 < pending < a.backwards:
        passes = words.count(pending, "backward pass", "backward passes")
        message = f"The checkpoint was saved {passes} into step {pair.step}, and the restart lacks those gradients."
        fix = "Save only right after an update, or save each weight's .grad too."
    elif a.backwards != b.backwards:
        message = f"In step {pair.step}, the count of backward passes is {pair.versus(a.backwards, b.backwards)}."
        fix = "Save only right after an update, and restore the count of accumulated batches."
    else:
        sides = ["gradients left over" if summaries.total_norm(side.carried or {}) else "none" for side in (a, b)]
        message = f"Step {pair.step} begins with {pair.versus(*sides)}, so {size}."
        fix = "Zero the gradients before each step's first backward pass, or save and load each weight's .grad."
    return pair.finding(message, keys=names, fix=fix)


def frozen(found: Difference) -> Finding:
    pair, name = found.pair, found.names[0]
    sides = ["a gradient" if name in side else "none" for side in (found.a, found.b)]
    fix = "Freeze and unfreeze by the restored step: requires_grad is in no state_dict."
    message = f"At step {pair.step}, `{name}` has {pair.versus(*sides)}: its requires_grad may differ."
    return pair.finding(message, keys=found.names, fix=fix)


def update(found: Difference) -> Finding:
    message = (
        f"At step {found.pair.step}, the gradients agree, but the update differs: the optimizer depends on something "
        "outside its state and param_groups."
    )
    return found.pair.finding(message, keys=found.names, fix="Save that too, such as a counter.")


def average(found: Difference) -> Finding:
    message = f"Before step {found.pair.step}, a copy of the weights moves differently, although the weights agree."
    fix = "It is updated by a counter or setting that the checkpoint lacks. Save that too."
    return found.pair.finding(message, keys=found.names, fix=fix)


def _leap(pair: UpdatePair, what: str, drift: float) -> Finding:
    before = f"Until then the runs were within {drift:.2g} of each other, so rounding does not explain it."
    return pair.finding(f"At step {pair.step}, {what}. {before}", fix=_UNSEEN)


def _unexplained(pair: UpdatePair, what: str, detail: str) -> Finding:
    message = f"At step {pair.step}, the weights and all the inputs that were seen are the same, yet {what}{detail}."
    return pair.finding(message, fix=_UNSEEN)
