"""Reading the second pass of `repeat`: the first op that gives other values, and the generator behind it."""

from typing import NamedTuple

from samerun.runs.streams import is_global
from samerun.runs.wording.streams import label
from samerun.traces import summaries
from samerun.traces.reader import Trace
from samerun.traces.records import Draw, Op

_RANDOM = ("rand", "uniform", "normal", "bernoulli", "dropout", "multinomial", "exponential", "poisson")
_FROM_WORKER = "aten.set_."
_FROM_OUTSIDE = ("lift_fresh", "scalar_tensor", _FROM_WORKER)


class Culprit(NamedTuple):
    sentence: str
    site: str | None
    random: bool
    stream: str | None = None


def find_culprit(a: Trace, b: Trace, rank: int) -> Culprit | None:
    first, second = a.op_trace.get(rank, []), b.op_trace.get(rank, [])
    ops = [[(place, r) for place, r in enumerate(records) if isinstance(r, Op)] for records in (first, second)]
    batches = [[update.batch and update.batch.content for update in trace.ranks.get(rank, [])] for trace in (a, b)]
    if batches[0] == batches[1]:  # workers hand their batches over in any order
        ops = [[(place, op) for place, op in side if _FROM_WORKER not in op.name] for side in ops]
    for (place, x), (_, y) in zip(*ops, strict=False):
        if x.name != y.name:
            return _drawn(first, second, place) or Culprit(f"The runs take different paths at {x.site}.", x.site, False)
        if not summaries.all_same(summaries.numbered(x.outputs), summaries.numbered(y.outputs)):
            return _culprit(x, _drawn(first, second, place), a.entropy)
    return None


def _culprit(op: Op, drawn: Culprit | None, entropy: list[str]) -> Culprit:
    name = op.name.removesuffix(".default")
    if any(word in name for word in _RANDOM):
        if drawn and drawn.site != op.site and not is_global(drawn.stream or ""):
            return drawn._replace(sentence=f"{drawn.sentence} {name} draws from it at {op.site}.", site=op.site)
        return drawn or Culprit(f"{name} at {op.site} draws from a generator with no fixed seed.", op.site, True)
    if not any(word in name for word in _FROM_OUTSIDE):
        where = f"in {op.node}, the backward pass of {op.site}" if op.node else f"at {op.site}"
        sentence = f"The first op to give other values from the same tensors is {name} {where}."
        if not (drawn and drawn.site == op.site) and op.site not in entropy:
            return Culprit(sentence, op.site, False)
    if drawn:
        return drawn
    if entropy:
        site = op.site if op.site in entropy else entropy[0]
        return Culprit(f"The generator made at {site} has no seed.", site, True)
    return Culprit(f"Other values come into torch at {op.site}.", op.site, False)


def _drawn(first: list[Op | Draw], second: list[Op | Draw], place: int) -> Culprit | None:
    """The last stream that was left in another state up to this op's line, at the first line that touched it."""
    theirs = {(r.stream, r.site, r.state) for r in second if isinstance(r, Draw)}
    site = first[place].site
    # A line's draws are noted when it ends, after its ops.
    end = next((i for i in range(place, len(first)) if first[i].site != site), len(first))
    odd = [r for r in first[:end] if isinstance(r, Draw) and (r.stream, r.site, r.state) not in theirs]
    if not odd:
        return None
    origin = next(draw for draw in odd if draw.stream == odd[-1].stream)
    name = label(origin.stream)
    return Culprit(
        f"The first use of {name}, at {origin.site}, has no fixed seed behind it.", origin.site, True, origin.stream
    )
