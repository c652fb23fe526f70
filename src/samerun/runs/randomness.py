"""Random streams. One is blamed only if it differs, is drawn from, and has an effect."""

from samerun.core.report import Finding
from samerun.runs.inventory import NEVER_SAVED, NOT_LOADED, SAVED_WRONG
from samerun.runs.pairs import Pair
from samerun.traces.records import Event, Streams, Update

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


def label(stream: str) -> str:
    if not is_global(stream):
        return f"the generator `{stream.removeprefix('var ')}`"
    return f"{_GLOBAL[stream]} generator" if stream in _GLOBAL else f"the generator of {stream}"


def is_global(stream: str) -> bool:
    return not stream.startswith("var ")


def at_start(update: Update) -> Streams:
    """Before the first forward pass, or at the step's end if none was seen."""
    return update.calls[0].rng if update.calls else update.rng


def differing_streams(pair: Pair) -> list[str]:
    moments = [(x.rng, y.rng) for x, y in pair.calls] or [(pair.a.rng, pair.b.rng)]
    found = dict.fromkeys(name for a, b in moments for name in a if name in b and a[name] != b[name])
    return [name for name in found if name not in pair.runs.wild]


def parting_streams(pair: Pair) -> list[str]:
    """Those that agree as the step begins, and not as it ends."""
    a, b = at_start(pair.a), at_start(pair.b)
    return [name for name in a if a[name] == b.get(name) and pair.a.rng.get(name) != pair.b.rng.get(name)]


def drawn_before(timeline: list[Update], index: int, stream: str) -> bool:
    """Between the update before and this one's first forward pass, as sampling and augmentation do."""
    index = index or min(1, len(timeline) - 1)
    return timeline[index - 1].rng.get(stream) != at_start(timeline[index]).get(stream)


def drawn_for_batch(pair: Pair, stream: str) -> bool:
    """If it is at nearly every step, a validation's forward pass may have come first in this one."""
    return drawn_before(pair.timeline, pair.index, stream) or drawn_every_step(pair, stream)


def drawn_every_step(pair: Pair, stream: str) -> bool:
    """As opposed to now and then, as a shuffle or an evaluation does."""
    steps = [index for index, update in enumerate(pair.timeline) if update.optimizer == pair.a.optimizer][1:50]
    return sum(drawn_before(pair.timeline, index, stream) for index in steps) > 0.8 * len(steps)


def drawn_within(pair: Pair, stream: str) -> bool:
    """From the first forward pass to the update, as dropout does."""
    if not pair.a.calls:
        return drawn_before(pair.timeline, pair.index, stream)
    return pair.a.calls[0].rng.get(stream) != pair.a.rng.get(stream)


def restored(pair: Pair, stream: str) -> Event | None:
    """The restart's last restore of this stream, if it put back a state that the killed run had at its save."""
    restores = _events(pair.runs.b[pair.rank][0], "restore", stream)
    if not pair.runs.restart or not restores:
        return None
    offset = pair.runs.offset
    states = {event.state for event in _events(pair.timeline[offset], "capture", stream)}
    states |= {pair.timeline[max(offset - 1, 0)].rng.get(stream), at_start(pair.timeline[offset]).get(stream)}
    return restores[-1] if restores[-1].state in states else None


def finding(pair: Pair, stream: str, effect: str) -> Finding:
    """`effect` completes "so ..."."""
    subject = f"At step {pair.step}, {label(stream)} is in another state"
    if not pair.runs.restart:
        return pair.finding("rng", f"{subject}, so {effect}.", keys=[stream.removeprefix("var ")])
    clue, fix, fate = _clue(pair, stream)
    details = {"fate": fate} if fate else {}
    message = f"{subject}, so {effect}{f': {clue}' if clue else ''}."
    return pair.finding("rng", message, keys=[stream.removeprefix("var ")], fix=fix, **details)


def _events(update: Update, kind: str, stream: str) -> list[Event]:
    return [event for event in update.events if (event.event, event.stream) == (kind, stream)]


def _clue(pair: Pair, stream: str) -> tuple[str, str, str | None]:
    """What happened, the fix, and the state's fate."""
    runs, opening = pair.runs, pair.runs.b[pair.rank][0]
    state, restores = at_start(opening).get(stream), _events(opening, "restore", stream)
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
    if is_global(stream) and _events(pair.timeline[runs.offset], "capture", stream):
        return "its state is taken at the save, but never restored", fix, NOT_LOADED
    if state == at_start(pair.timeline[0]).get(stream):
        return "it starts again from its seed", fix, NEVER_SAVED if is_global(stream) else None
    return ("it is never restored", fix, NEVER_SAVED) if is_global(stream) else ("", fix, None)


def _states(update: Update, stream: str) -> set[str | None]:
    captured = {event.state for event in _events(update, "capture", stream)}
    return {at_start(update).get(stream), update.rng.get(stream), *captured} - {None}


def _at(event: Event) -> str:
    return f" at {event.site}" if event.site else ""
