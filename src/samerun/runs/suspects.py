"""From what was observed to theories: what may have caused it, the likeliest first, and how each is put back."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samerun.runs import differences, streams, variables
from samerun.runs.batches import OtherBatch
from samerun.runs.differences import Difference, Kind
from samerun.runs.observe import Observation
from samerun.runs.pairs import UpdatePair
from samerun.runs.variables import Behaviour, Variable
from samerun.traces import summaries

ORDER = (
    "checkpoint", "replica", "weights", "buffers", "optimizer", "hyperparameters", "scaler", "mode", "rng", "data",
    "gradients", "state", "rounding", "unknown",
)  # fmt: skip


class Remedy(NamedTuple):
    """A part of the state that the probe can take over from the uninterrupted run: all of it, or only `names`."""

    part: str
    names: Sequence[str] = ()
    every_step: bool = False
    """Otherwise only in the restart's first update."""


class Suspect(NamedTuple):
    cause: str
    found: list[Difference]
    """What it would explain, on each rank. All are of one kind."""
    remedies: Sequence[Remedy] = ()
    streams: Sequence[str] = ()
    variables: Sequence[Variable] = ()
    """This and `streams` are what is blamed, where that is something else than what was found to differ."""


Theory = list[Suspect]

# Each kind's cause, and the part that puts it back if it is wrong from the restart on.
_KINDS = {
    Kind.TIES: ("weights", "ties"),
    Kind.WEIGHTS: ("weights", "weights"),
    Kind.BUFFERS: ("buffers", "buffers"),
    Kind.COPIES: ("weights", "variables"),
    Kind.HELD: ("optimizer", "optimizer"),
    Kind.OPTIMIZER: ("optimizer", "optimizer"),
    Kind.SCALER: ("scaler", "scaler"),
    Kind.SETTINGS: ("hyperparameters", "schedule"),
    Kind.MODE: ("mode", "modes"),
    Kind.INPUTS: ("data", "batch"),
    Kind.STREAM: ("rng", "streams"),
    Kind.FORWARD: ("unknown", ""),
    Kind.FROZEN: ("gradients", "gradients"),
    Kind.GRADIENTS: ("unknown", ""),
    Kind.UPDATE: ("optimizer", ""),
    Kind.AVERAGE: ("weights", ""),
}
_FIRST_BATCH, _BATCHES = Remedy("batch"), Remedy("batch", every_step=True)


def theories(observation: Observation) -> list[Theory]:
    """Never empty. The last one holds only what was found to differ, and is what stands if no experiment cures."""
    lost, rest = _split(observation)
    if not rest or any(suspect.found[0].kind <= Kind.BUFFERS for suspect in lost):
        return [lost]  # from other weights, all that follows may differ
    guesses = _for_inputs(rest[0], observation) if rest[0][0].kind is Kind.INPUTS else _for_others(rest[0], observation)
    return [lost + guess for guess in guesses]


def _split(observation: Observation) -> tuple[Theory, list[list[Difference]]]:
    """State that the restart began without, which is a cause whatever else is; and the other differences, by kind."""
    by_kind: dict[Kind, list[Difference]] = {}
    for difference in observation.differences:
        by_kind.setdefault(difference.kind, []).append(difference)
    if any(not difference.pair.b.state for difference in by_kind.get(Kind.OPTIMIZER, ())):
        by_kind.pop(Kind.SETTINGS, None)  # they are in the same state_dict
    lost, rest = [], []
    for kind, found in by_kind.items():
        pair = found[0].pair
        at_once = pair.is_first or not pair.runs.restart or (kind is Kind.OPTIMIZER and pair.is_optimizers_first)
        if kind is Kind.SETTINGS or (kind < Kind.SETTINGS and at_once):
            lost.append(_itself(found))
        else:
            rest.append(found)
    return lost, rest


def _itself(found: list[Difference]) -> Suspect:
    kind, pair = found[0].kind, found[0].pair
    cause, part = _KINDS[kind]
    names = _names(found) if kind in (Kind.COPIES, Kind.STREAM) else ()
    remedies = [Remedy(part, names, every_step=kind is Kind.SETTINGS)] if part else []
    if kind is Kind.OPTIMIZER and not pair.b.state:
        remedies.append(Remedy("settings"))
    if kind is Kind.STREAM and not any(streams.differs_at_start(d.pair.opening, s) for d in found for s in names):
        remedies = [Remedy("draws", names, every_step=True)]
    if kind is Kind.COPIES and pair.forward_same and not differences.optimizer(pair) and _moves_weights(pair):
        cause = "optimizer"  # the update depends on it, as on a momentum
    untrained = kind in (Kind.WEIGHTS, Kind.COPIES) and not pair.runs.held.issuperset(_names(found))
    if untrained and not pair.forward_same:  # as a teacher, which has made the first targets by then
        remedies.append(_FIRST_BATCH)
    if kind is Kind.GRADIENTS and (not pair.runs.restart or pair.other_accumulation):
        cause, remedies = "gradients", [Remedy("gradients")]
    if kind is Kind.INPUTS:
        remedies = [_BATCHES, *_streams_in_step(found, every_step=True)]
    return Suspect(cause, found, remedies, streams=names if kind is Kind.STREAM else ())


def _moves_weights(pair: UpdatePair) -> bool:
    """True if the update differs. One that is made by hand shows only as the next step begins."""
    following = pair.runs.pair(pair.rank, pair.index + 1)
    if following and pair.a.after == summaries.only(pair.a.weights, pair.a.after):
        return bool(summaries.differing(summaries.only(following.a.weights, pair.a.after), following.b.weights))
    return bool(differences.update(pair))


def _for_inputs(found: list[Difference], observation: Observation) -> Iterator[Theory]:
    """Replaying every batch cures whatever made them, so it comes last."""
    batch, pair = OtherBatch(found[0]), found[0].pair
    made_already = [_FIRST_BATCH] if pair.index == pair.runs.offset else []
    first_inputs = [_FIRST_BATCH, *_streams_in_step(found, every_step=False)]
    if batch.is_computed:
        yield from _for_excused_tensors(observation)
    if batch.is_only_one():
        yield [Suspect("state" if batch.is_carried else "data", found, first_inputs)]
    for names in _feeding_streams(batch, found):
        # A generator of the job's own holds the data's order if it is drawn from rarely, and picks other samples.
        is_rare = not any(streams.is_global(stream) or streams.drawn_every_step(pair, stream) for stream in names)
        picks = not batch.is_computed and not batch.same_samples
        cause = "data" if is_rare and picks and pair.runs.restart else "rng"
        yield [Suspect(cause, found, [Remedy("streams", names), *made_already], streams=names)]
    if in_loader := batch.loader_streams():
        yield [_itself(found)._replace(cause="rng", streams=in_loader)]
        return
    if batch.source is None and (batch.same_samples or not batch.a):
        cause = "state" if batch.is_computed else "data"
        for theory in _variables(found, cause, Behaviour.LOST):
            yield [theory[0]._replace(remedies=[*theory[0].remedies, *(first_inputs if made_already else ())])]
    yield [_itself(found)]


def _feeding_streams(batch: OtherBatch, found: list[Difference]) -> list[list[str]]:
    """Those that differ and may have made the batch: first the ones drawn from at every step, then all."""
    pair, names = batch.pair, []
    for stream in dict.fromkeys(stream for difference in found for stream in streams.differing(difference.pair)):
        # A job that fetches ahead draws its batch during the step before.
        inside = (batch.is_computed or not pair.is_first) and not batch.a and streams.drawn_within(pair, stream)
        drawn = inside or streams.drawn_before(pair, stream) or streams.drawn_every_step(pair, stream)
        misplaced = batch.seeds(stream) or (batch.source is not None and streams.restored(pair, stream))
        # A loader's draws pick other samples only where an epoch begins.
        picks = batch.ids[0] is None or batch.same_samples or _shuffles(pair, stream)
        if drawn and picks and not misplaced:
            names.append(stream)
    usual = [stream for stream in names if streams.drawn_every_step(pair, stream)]
    return [group for group in (usual, names if names != usual else []) if group]


def _shuffles(pair: UpdatePair, stream: str) -> bool:
    begins = all(update.batch and update.batch.opened == update.number for update in (pair.a, pair.b))
    return begins and (stream != "torch" or (pair.a.batch is not None and pair.a.batch.shuffled_by_torch))


def _streams_in_step(found: list[Difference], *, every_step: bool) -> list[Remedy]:
    """Other batches draw other counts of numbers, so a replay also keeps up the streams that are not at fault."""
    names = set(found[0].pair.a.rng)
    for difference in found:
        pair, batch = difference.pair, OtherBatch(difference)
        wrong = [stream for stream in names if streams.differs_at_start(pair.opening, stream)]
        names -= {stream for stream in wrong if not streams.restored(pair, stream) and not batch.seeds(stream)}
    return [Remedy("draws", sorted(names), every_step)] if names else []


def _for_others(found: list[Difference], observation: Observation) -> Iterator[Theory]:
    itself, pair = _itself(found), found[0].pair
    if found[0].kind is Kind.STREAM or (itself.remedies and pair.is_first):
        yield [itself]
        return
    yield from _for_excused_tensors(observation)
    differing = [stream for difference in found for stream in streams.differing(difference.pair)]
    drawn = [stream for stream in differing if streams.drawn_within(pair, stream) or streams.drawn_before(pair, stream)]
    if names := list(dict.fromkeys(drawn)):
        first_batch = [_FIRST_BATCH] if pair.is_first else []
        yield [Suspect("rng", found, [Remedy("streams", names), *first_batch], streams=names)]
    unseen = [mode for d in found for mode in differences.modes(d.pair, d.pair.a.evaluating, d.pair.b.evaluating)]
    if unseen and found[0].kind is not Kind.MODE:  # of models whose calls are not seen, such as a teacher
        yield [_itself(unseen)]
    cause = "state" if itself.cause == "unknown" else itself.cause
    yield from _variables(found, cause, Behaviour.LOST, Behaviour.PASSING)
    yield from _variables(found, cause, Behaviour.BOOKKEEPING)
    yield [itself._replace(remedies=())]


def _for_excused_tensors(observation: Observation) -> Iterator[Theory]:
    for kind in (Kind.WEIGHTS, Kind.BUFFERS, Kind.COPIES):
        found = [excused for excused in observation.excused_tensors if excused.kind is kind and excused.pair.is_first]
        if found:
            yield [_itself(found)]


def _variables(found: list[Difference], cause: str, *behaviours: Behaviour) -> Iterator[Theory]:
    """The job's own, and then with those of its libraries."""
    every = [variable for variable in variables.differing(found[0].pair.runs) if variable.behaviour in behaviours]
    own = [variable for variable in every if variable.is_own]
    for group in (own, every if every != own and Behaviour.LOST in behaviours else []):
        if group:
            yield [blaming(Suspect(cause, found), group)]


def blaming(suspect: Suspect, group: Sequence[Variable]) -> Suspect:
    """The same suspect, with these variables in the place of its own."""
    others = [remedy for remedy in suspect.remedies if remedy.part != "variables"]
    remedy = Remedy("variables", [variable.name for variable in group])
    return suspect._replace(remedies=[remedy, *others], variables=group)


def _names(found: list[Difference]) -> list[str]:
    return list(dict.fromkeys(name for difference in found for name in difference.names))
