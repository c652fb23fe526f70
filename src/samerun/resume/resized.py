"""A restart on another number of ranks: it must hold the same state, and follow the straight run to rounding.

No rank has its counterpart, so only what belongs to the whole job is compared.
"""

import math
from collections.abc import Callable
from typing import Literal

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.resume.report import Trial
from samerun.resume.restart import Restart
from samerun.runs.naming import aligned
from samerun.runs.straight import noise_floor
from samerun.traces import summaries
from samerun.traces.reader import Ranks, step_numbers
from samerun.traces.records import Summaries, Update

_SAME_BATCH = 1e-5
_SAME_JOB = "Keep the global batch, and switch off what each rank does for itself, such as dropout or BatchNorm."


def compare_resized(restart: Restart, trial: Trial) -> None:
    """Add the findings and fields to `trial`."""
    reference = restart.lineage.reference(restart.straight)
    every, steps = _by_update(reference), step_numbers(restart.straight.updates)[restart.offset :]
    theirs, ours = every[restart.offset :], _by_update(restart.trace.ranks)
    ours = [[aligned(a[0], update) for update in b] for a, b in zip(theirs, ours, strict=False)]
    if not ours:
        return
    sizes = f"{words.count(len(ours[0]), 'rank')}, not {len(reference)}"
    trial.title += f", and restarted on {sizes}"
    trial.fields |= {"ranks": len(ours[0]), "first_step": steps[0], "last_step": steps[len(ours) - 1]}
    trial.covered = f"steps {steps[0]} to {steps[len(ours) - 1]} on {sizes}, to rounding"
    trial.unseen.append("each rank's own buffers, variables and random state, which another world size cannot have")
    if not all(_whole(side, lambda update: update.weights) for side in (theirs[0], ours[0])):
        trial.unseen.append("sharded weights and optimizer state, but for their first elements and their effect")
    ignored, floor = restart.request.ignored, noise_floor(restart.straight)
    trial.findings += _lost_state(theirs[0], ours[0], steps[0], ignored)
    drift = restart.lineage.drift or 0.0
    for step, a, b in zip(steps, theirs, ours, strict=False):
        if trial.errors:
            break
        gap = _gap(a, b)
        limit = 10 * floor if step == steps[0] else max(10 * floor, 100 * drift)
        if finding := _other_batch(a, b, step, every) or _other_settings(a, b, step, ignored):
            trial.findings.append(finding)
            break
        if gap > limit:
            message = f"On {sizes}, step {step}'s gradients differ by about {gap:.2g} of their size."
            trial.findings.append(blocked(f"{message} The world size alone may do that.", fix=_SAME_JOB))
            break
        drift = max(drift, gap)
    trial.fields["departure_step"] = next((error.step for error in trial.errors), None)
    restart.lineage.drift = drift
    if drift and not trial.findings:
        message = f"On {sizes}, the steps differ by rounding: at most {drift:.1g} of their size."
        severity: Literal["error", "warning"] = "error" if restart.request.exact else "warning"
        trial.findings.append(Finding(cause="rounding", severity=severity, message=message, step=steps[0]))


def _by_update(ranks: Ranks) -> list[list[Update]]:
    """For each update, every rank's record of it."""
    return [list(updates) for updates in zip(*ranks.values(), strict=False)]


def _whole(ranks: list[Update], get: Callable[[Update], Summaries]) -> Summaries:
    """The tensors of all the ranks together, or none if the ranks hold shards of them."""
    found: Summaries = {}
    for update in ranks:
        if summaries.differing(found, get(update)):
            return {}
        found |= get(update)
    return found


def _lost_state(a: list[Update], b: list[Update], step: int, ignored: Callable[[str], bool]) -> list[Finding]:
    found = []
    kinds: dict[str, Callable[[Update], Summaries]] = {"weights": lambda u: u.weights, "optimizer": lambda u: u.state}
    for cause, get in kinds.items():
        whole = _whole(a, get), _whole(b, get)
        names = summaries.differing(*whole) if all(whole) else _other_first_elements(get(a[0]), get(b[0]))
        if not any(map(get, b)):
            names = list(get(a[0]))
        if names := [name for name in names if not ignored(name)]:
            message = f"At step {step}, `{names[0]}` in the restart is not as the killed process had it."
            fix = "Save it in a form that does not depend on the world size, and load it on every rank."
            found.append(Finding(cause=cause, message=message, keys=names, step=step, fix=fix))
    return found


def _other_first_elements(a: Summaries, b: Summaries) -> list[str]:
    """However a tensor is sharded, the first rank holds its first element."""
    firsts = {name: [summaries.parse(side[name]).samples[:1] for side in (a, b)] for name in a if name in b}
    return [name for name, (x, y) in firsts.items() if x and y and x != y]


def _batch_norm(ranks: list[Update]) -> float:
    """The norm of all the ranks' float inputs, which does not depend on how a batch is cut up."""
    inputs = [summary for update in ranks for call in update.calls for summary in call.inputs.values()]
    return math.hypot(*(summaries.parse(summary).norm for summary in inputs))


def _other_batch(a: list[Update], b: list[Update], step: int, every: list[list[Update]]) -> Finding | None:
    size = _batch_norm(b)
    if math.isclose(_batch_norm(a), size, rel_tol=_SAME_BATCH) or _gap(a, b) < _SAME_BATCH:
        return None
    for other, ranks in zip(step_numbers([ranks[0] for ranks in every]), every, strict=True):
        if math.isclose(_batch_norm(ranks), size, rel_tol=_SAME_BATCH / 10):
            message = f"After the restart, step {step} trains on the global batch of step {other}."
            return Finding(
                cause="data", message=message, step=step, fix="Save the count of global batches, and load it."
            )
    return blocked(f"Step {step} has another global batch on this world size, so the runs part.", fix=_SAME_JOB)


def _other_settings(a: list[Update], b: list[Update], step: int, ignored: Callable[[str], bool]) -> Finding | None:
    """Called only if the global batch is the same, so the learning rate has no reason to be scaled."""
    for name, value in a[0].settings.items():
        other = b[0].settings.get(name, value)
        is_float = isinstance(value, float) and isinstance(other, float)
        if is_float and name.startswith("group") and not ignored(name) and not math.isclose(value, other):
            message = f"At step {step}, `{name}` is {other:.9g} in the restart, but {value:.9g} in the straight run."
            fix = "Save the scheduler, and load it. If the world size is meant to set this value, give it to --ignore."
            return Finding(cause="hyperparameters", message=message, keys=[name], step=step, fix=fix)
    return None


def _gap(a: list[Update], b: list[Update]) -> float:
    """How far apart the gradients are, relative to their size. Of shards, only the norms can be compared."""
    whole = [_whole(side, lambda update: update.gradients) for side in (a, b)]
    if whole[0].keys() & whole[1].keys():
        return summaries.distance(*whole)
    x, y = (_gradient_norms(side, own) for side, own in zip((a, b), whole, strict=True))
    if not x or x.keys() != y.keys():
        return math.inf
    return max(abs(x[name] - y[name]) for name in x) / max(*x.values(), 1e-38)


def _gradient_norms(ranks: list[Update], whole: Summaries) -> dict[str, float]:
    norms: dict[str, float] = {}
    for gradients in [whole] if whole else [update.gradients for update in ranks]:
        for name, summary in gradients.items():
            norms[name] = math.hypot(norms.get(name, 0), summaries.parse(summary).norm)
    return norms
