"""A random stream that is in another state, and how it came to be."""

from collections.abc import Sequence

from samerun.core.report import Finding
from samerun.runs.batches import OtherBatch
from samerun.runs.differences import Difference, Kind
from samerun.runs.inventory import NEVER_SAVED, NOT_LOADED, SAVED_WRONG
from samerun.runs.pairs import UpdatePair
from samerun.runs.streams import at_start, differing, events, is_global, restored
from samerun.traces.records import Event, Update

_GLOBAL = {"torch": "torch's", "cuda": "CUDA's", "numpy": "NumPy's global", "python": "Python's global"}
_SAVE = "Save samerun.torch.get_rng_state() in the checkpoint, and give it to samerun.torch.set_rng_state() last."
_ITER = (
    "Give the DataLoader a generator of its own, or restore the random state after iter(loader) when resuming in "
    "mid-epoch."
)
_FIRST_ITER = (
    "Take the state last when saving, and restore it just before the epoch's iter(loader). With persistent_workers, "
    "only a process's first iter() draws a seed for the workers: switch that off."
)
_IN_LOADER = (
    "Seed each sample's augmentation from the seed, the epoch and its index. A worker's generators are not saved, and "
    "skipping batches does not replay their draws."
)


def label(stream: str) -> str:
    if not is_global(stream):
        return f"the generator `{stream.removeprefix('var ')}`"
    return f"{_GLOBAL[stream]} generator" if stream in _GLOBAL else f"the generator of {stream}"


def label_or_name(name: str) -> str:
    """For a name that may be a stream's, or a tensor's or a module's."""
    return label(name) if name.partition(":")[0] in _GLOBAL or not is_global(name) else name


def finding(found: Difference, blamed: Sequence[str]) -> Finding:
    pair, keys = found.pair, [stream.removeprefix("var ") for stream in blamed]
    stream = next((stream for stream in blamed if stream in differing(pair)), blamed[0])
    effect = "the step draws other numbers" if found.kind is Kind.STREAM else "the step's results differ"
    if found.kind is Kind.INPUTS:
        batch = OtherBatch(found)
        effect = "the same samples are changed differently" if batch.same_samples else "another batch is drawn"
        if stream in batch.loader_streams() and not (stream in differing(pair) and batch.a in pair.a.fetches):
            message = f"At step {pair.step}, the loader changes its samples differently: {label(stream)} is in another"
            return pair.finding(f"{message} state while they are loaded.", keys=keys, fix=_IN_LOADER)
    clue, fix, fate = _clue(pair, stream) if pair.runs.restart else ("", None, None)
    message = f"At step {pair.step}, {label(stream)} is in another state, so {effect}{f': {clue}' if clue else ''}."
    if others := [label(other) for other in blamed if other != stream]:
        message += f" The same goes for {' and '.join(others)}."
    return pair.finding(message, keys=keys, fix=fix, fate=fate)


def _clue(pair: UpdatePair, stream: str) -> tuple[str, str, str | None]:
    """What happened, the fix, and the state's fate."""
    runs, opening = pair.runs, pair.opening.b
    state, restores = at_start(opening).get(stream), events(opening, "restore", stream)
    fix = _SAVE if is_global(stream) else "Save this generator's state, and restore it."
    if restore := restored(pair, stream):
        if state == at_start(pair.timeline[runs.offset]).get(stream):
            clue = "it was right at the restart, but since then the two runs have drawn from it differently"
            return clue, "Let whatever draws now and then, such as an evaluation, go by the restored step.", None
        since = opening.events[opening.events.index(restore) :]
        if opened := [event for event in since if (event.event, event.stream) == ("iter", stream)]:
            fix = _FIRST_ITER if runs.offset in runs.epochs else _ITER
            return f"it was restored, and then iter(DataLoader) drew from it{_at(opened[-1])}", fix, None
        clue = f"it was restored{_at(restore)}, but since then the two runs have not drawn the same numbers from it"
        return clue, "Take the state last when saving and restore it last, with the same draws after both.", None
    held = {state, *(event.state for event in restores)}
    for rank, updates in runs.a.items():
        theirs = updates[max(runs.offset - 1, 0) : runs.offset + 1]
        if rank != pair.rank and any(held & _states(update, stream) for update in theirs):
            return f"it holds rank {rank}'s state: only one rank's was saved, or loaded", fix, NEVER_SAVED
    if restores:
        steps = [runs.steps[i] for i, update in enumerate(pair.timeline) if held & _states(update, stream)]
        when = f"its state of step {steps[0]}" if steps else "a state that the killed run did not have at its save"
        return f"it was given {when}{_at(restores[-1])}", fix, SAVED_WRONG
    if is_global(stream) and events(pair.timeline[runs.offset], "capture", stream):
        return "its state is taken at the save, but never restored", fix, NOT_LOADED
    if state == at_start(pair.timeline[0]).get(stream):
        return "it starts again from its seed", fix, NEVER_SAVED if is_global(stream) else None
    return ("it is never restored", fix, NEVER_SAVED) if is_global(stream) else ("", fix, None)


def _states(update: Update, stream: str) -> set[str | None]:
    captured = {event.state for event in events(update, "capture", stream)}
    return {at_start(update).get(stream), update.rng.get(stream), *captured} - {None}


def _at(event: Event) -> str:
    return f" at {event.site}" if event.site else ""
