"""Which tensor or value of A goes with which of B."""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from typing import NamedTuple

from samerun.checkpoints.keys import Entry, renamed, top_level, under
from samerun.checkpoints.options import Options
from samerun.checkpoints.values import is_empty
from samerun.core.checkpoint import Value
from samerun.core.errors import UsageError
from samerun.core.globs import matcher
from samerun.formats.base.nodes import Computation

# Keys that collide when joined (`1` and `"1"`) are told apart by their paths, and failing that by their order.
_IDENTITIES: list[Callable[[Entry], Hashable]] = [
    lambda entry: (entry.key, entry.item.path),
    lambda entry: (entry.key, tuple(map(str, entry.item.path))),
    lambda entry: entry.key,
]


class Pairing(NamedTuple):
    pairs: list[tuple[Entry, Entry]]
    only_a: list[Entry]
    only_b: list[Entry]
    unused_rules: list[str]
    left_out: int = 0
    """How many keys `--only` and `--ignore` removed."""

    @property
    def size(self) -> int:
        return len(self.pairs) + len(self.only_a) + len(self.only_b)


def pair_up(a: list[Entry], b: list[Entry], options: Options) -> Pairing:
    """Applies every option but `only`."""
    a, b = under(options.a_root, a, options.names[0]), under(options.b_root, b, options.names[1])
    a, b, unused = renamed(a, b, options.rename)
    partners, b = _by_key(a, b) or _by_identity(a, b)
    pairing = Pairing(
        [(entry, partner) for entry, partner in zip(a, partners, strict=True) if partner],
        [entry for entry, partner in zip(a, partners, strict=True) if not partner and _is_missed(entry, options)],
        [entry for entry in b if _is_missed(entry, options)],
        unused,
    )
    return filtered(pairing, options.ignore, keep=False)


def _by_key(a: list[Entry], b: list[Entry]) -> tuple[list[Entry | None], list[Entry]] | None:
    """The partner of each of A, and the rest of B. None if a side has a key twice."""
    waiting = {entry.key: entry for entry in b}
    if len(waiting) < len(b) or len({entry.key for entry in a}) < len(a):
        return None
    partners = [waiting.pop(entry.key, None) for entry in a]
    return partners, list(waiting.values())


def _by_identity(a: list[Entry], b: list[Entry]) -> tuple[list[Entry | None], list[Entry]]:
    partners: list[Entry | None] = [None] * len(a)
    for identity in _IDENTITIES:
        waiting: dict[Hashable, deque[int]] = defaultdict(deque)
        for index, entry in enumerate(a):
            if partners[index] is None:
                waiting[identity(entry)].append(index)
        unpaired = []
        for entry in b:
            if queue := waiting.get(identity(entry)):
                partners[queue.popleft()] = entry
            else:
                unpaired.append(entry)
        b = unpaired
    return partners, b


def filtered(pairing: Pairing, patterns: tuple[str, ...], *, keep: bool) -> Pairing:
    """Keep, or drop, what the patterns match. They match a key as either side has it, or as it was renamed."""
    if not patterns:
        return pairing
    matches = matcher(patterns)

    def stays(*entries: Entry) -> bool:
        names = {entry.key for entry in entries} | {entry.original for entry in entries}
        return any(map(matches, names)) == keep

    result = pairing._replace(
        pairs=[pair for pair in pairing.pairs if stays(*pair)],
        only_a=list(filter(stays, pairing.only_a)),
        only_b=list(filter(stays, pairing.only_b)),
    )
    return result._replace(left_out=pairing.left_out + pairing.size - result.size)


def idle_patterns(pairing: Pairing, patterns: tuple[str, ...]) -> list[str]:
    """The patterns that match no key."""
    return [pattern for pattern in patterns if not filtered(pairing, (pattern,), keep=True).size]


def require_matches(pairing: Pairing, patterns: tuple[str, ...]) -> None:
    """Raise if a pattern matches no key: a misspelt one would pass whatever it was meant to cover."""
    idle = idle_patterns(pairing, patterns)
    if idle:
        entries = [a for a, _ in pairing.pairs] + pairing.only_a + pairing.only_b
        starts = top_level(entry.key for entry in entries)
        raise UsageError(f"--only {idle[0]} matches no key. Keys start with: {starts}")


def _is_missed(entry: Entry, options: Options) -> bool:
    """True if the other side's lack of this entry is a difference."""
    if not isinstance(entry.item, Value):
        return True
    # DCP and safetensors cannot keep an empty dict or list, a tensor's attributes or a graph.
    value = entry.item.value
    return not (options.tensors_only or is_empty(value) or isinstance(value, Computation))
