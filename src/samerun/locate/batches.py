"""Findings on what goes into a step: the batches, and the random state."""

from collections import defaultdict
from collections.abc import Iterator

from samerun.core import words
from samerun.core.report import Finding, blocked
from samerun.locate import wording
from samerun.locate.sides import Sides
from samerun.probe.modules.recording import Record

_DATA_FIX = "Give both programs the same samples in each step. Their order, and how they are split, may differ."


def data_findings(sides: Sides, step: int) -> Iterator[Finding]:
    """Where the step's samples differ. A batch that only one side has is a fault if the gradients show it."""
    batches = [each for each in sides.follower.records("batch") if each["step"] == step]
    trains = sides.reference.trains
    if trains:
        strange = [each for each in batches if each["trains"] and (each["lacking"] or not each["is_found"])]
    else:
        # B's last batch may reach past what A recorded.
        strange = [each for each in batches if not each["is_found"]]
    missed, total = _missed_samples(sides, step, batches)
    shows = bool(sides.failing("gradients", step)) or not sides.measured("gradients", step)
    if strange and (missed or (trains and shows)):
        message = _other_batch(sides, strange[0], step)
        yield sides.finding("data", message, step, rank=strange[0]["rank"], fix=_DATA_FIX)
    elif missed:
        message = f"{sides.b} leaves out {missed:,} of {sides.a}'s {words.count(total, 'sample')}."
        if len(sides.follower.ranks) > 1 and _ranks_share_samples(batches):
            message += " Its ranks get the same samples."
        if trains:
            yield sides.finding("data", message, step, severity="error" if shows else "warning", fix=_DATA_FIX)
        else:
            yield blocked(message, fix="Give both the same samples, or ask for fewer --steps.")
    found = {(each["rank"], each["number"]) for each in batches if each["is_found"]}
    for measure in sides.failing("forward", step):
        if is_data(measure) and (measure["rank"], measure["number"]) in found:
            message = f"For the same samples, {wording.boundary(measure, sides)} differs."
            if "first" in measure:
                message += f" The first element that does is {measure['first']}."
            yield sides.finding("data", message, step, rank=measure["rank"], fix=_DATA_FIX)


def is_data(measure: Record) -> bool:
    """True for what the script gives a model, unless it made that from what a model gave."""
    return measure["module"] is None and (not measure["is_float"] or measure["is_batch"])


def rng_findings(sides: Sides, step: int) -> Iterator[Finding]:
    for record in sides.follower.records("other_random_state"):
        if record["step"] == step:
            message = (
                f"The model draws random numbers, and {sides.b} calls it with another random state, at "
                f"{wording.short_site(record['site'])}. It was given {sides.a}'s from there on."
            )
            fix = "Seed both alike, and look for a draw that only one of them makes."
            yield sides.finding("rng", message, step, rank=record["rank"], fix=fix)


def _missed_samples(sides: Sides, step: int, batches: list[Record]) -> tuple[int, int]:
    """How many of the reference's samples no rank of the follower had, and how many there are."""
    seen, sizes = defaultdict(set), {}
    for batch in batches:
        for each in batch["seen"]:
            seen[each["rank"], each["number"]].update(each["rows"])
            sizes[each["rank"], each["number"]] = each["of"]
    missed = total = 0
    for source in sides.reference.batches:
        trains_in_step = source.step == step and source.trains
        is_judged = trains_in_step if sides.reference.trains else source.number in sides.passes
        if is_judged and source.batch:
            rows = source.batch.shape[0] if source.batch.shape else 1
            size = sizes.get((source.rank, source.number), rows)
            missed += size - len(seen[source.rank, source.number])
            total += size
    # One sample of the follower's cannot stand for several equal ones.
    return max(missed, total - sum(batch["used"] for batch in batches)), total


def _other_batch(sides: Sides, batch: Record, step: int) -> str:
    start = f"The batch that {sides.b} gives its model at {wording.short_site(batch['site'])}"
    if batch["lacking"]:
        return f"{start} has {words.count(batch['lacking'], 'sample')} that {sides.a} does not have in this step."
    if batch.get("step_a"):
        return f"{start} is one of {sides.a}'s step {batch['step_a']}."
    shapes = [list(each.batch.shape) for each in sides.reference.batches if each.step == step and each.batch]
    if shapes and batch["shape"] not in shapes:
        return (
            f"{start} has none of {sides.a}'s samples. Its shape is {batch['shape']}, and {sides.a}'s is {shapes[0]}."
        )
    return f"{start} has none of {sides.a}'s samples."


def _ranks_share_samples(batches: list[Record]) -> bool:
    by_rank = defaultdict(list)
    for batch in batches:
        by_rank[batch["rank"]].append(batch["seen"])
    first, *others = by_rank.values()
    return all(other == first for other in others)
