"""Facts about random streams: which differ, when a run draws from them, and whether a restart restored them."""

from samerun.runs.pairs import UpdatePair
from samerun.traces.records import Event, Streams, Update


def is_global(stream: str) -> bool:
    return not stream.startswith("var ")


def at_start(update: Update) -> Streams:
    """The streams before the first forward pass, or at the step's end if none was seen."""
    return update.calls[0].rng if update.calls else update.rng


def differing(pair: UpdatePair) -> list[str]:
    moments = [(x.rng, y.rng) for x, y in pair.calls] or [(pair.a.rng, pair.b.rng)]
    found = dict.fromkeys(name for a, b in moments for name in a if name in b and a[name] != b[name])
    return [name for name in found if name not in pair.runs.unseeded]


def differs_at_start(pair: UpdatePair, stream: str) -> bool:
    return at_start(pair.a).get(stream) != at_start(pair.b).get(stream)


def drawn_before(pair: UpdatePair, stream: str, index: int | None = None) -> bool:
    """True if it is drawn from after the update before, and before the first forward pass, as for sampling."""
    index = (pair.index if index is None else index) or min(1, len(pair.timeline) - 1)
    return pair.timeline[index - 1].rng.get(stream) != at_start(pair.timeline[index]).get(stream)


def drawn_every_step(pair: UpdatePair, stream: str) -> bool:
    """True if it is drawn from before most steps, and not now and then, as for a shuffle or an evaluation."""
    early = range(1, min(len(pair.timeline), 100))
    own = [index for index in early if pair.timeline[index].optimizer == pair.a.optimizer]
    return sum(drawn_before(pair, stream, index) for index in own) > 0.8 * len(own)


def drawn_within(pair: UpdatePair, stream: str) -> bool:
    """True if it is drawn from between the first forward pass and the update, as for dropout."""
    if not pair.a.calls:
        return drawn_before(pair, stream)
    return pair.a.calls[0].rng.get(stream) != pair.a.rng.get(stream)


def restored(pair: UpdatePair, stream: str) -> Event | None:
    """The restart's last restore of this stream, if it put back a state that the killed run had at its save."""
    restores = events(pair.opening.b, "restore", stream)
    if not pair.runs.restart or not restores:
        return None
    offset = pair.runs.offset
    states = {event.state for event in events(pair.timeline[offset], "capture", stream)}
    states |= {pair.timeline[max(offset - 1, 0)].rng.get(stream), at_start(pair.timeline[offset]).get(stream)}
    return restores[-1] if restores[-1].state in states else None


def events(update: Update, kind: str, stream: str) -> list[Event]:
    return [event for event in update.events if (event.event, event.stream) == (kind, stream)]
