"""Finding a tensor's contents under another key: a tied weight, or two layers that changed places."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

from samerun.checkpoints.heads import Head, head_box, heads_of
from samerun.checkpoints.keys import Entry
from samerun.checkpoints.measure import identical
from samerun.checkpoints.pair import Sources
from samerun.core.checkpoint import Tensor
from samerun.core.errors import DamageError
from samerun.core.reader import Reader
from samerun.core.rows import Rows
from samerun.core.source import Source
from samerun.core.work import run_units

_MOST_CANDIDATES = 3


class Candidate(NamedTuple):
    """A tensor that may be a duplicate of another."""

    key: str
    tensor: Tensor
    head: Head

    @property
    def likeness(self) -> Hashable:
        return self.tensor.dtype, self.tensor.shape, self.head


def with_heads(source: Source, entries: Iterable[Entry], like: Iterable[Tensor]) -> list[Candidate]:
    """Those of the entries that have the type and shape of one in `like`, each with its head."""
    kinds = {(tensor.dtype, tensor.shape) for tensor in like}
    wanted = []
    for entry in entries:
        item = entry.item
        if isinstance(item, Tensor) and item.nbytes and (item.dtype, item.shape) in kinds:
            wanted.append(Candidate(entry.key, item, None))
    heads = run_units(functools.partial(_read_head, source), wanted, threads=source.readers)
    return [each._replace(head=found) for each, found in heads]


def find_duplicates(
    sources: Sources, known: Sequence[Candidate], sought: Sequence[Candidate], executor: Executor | None
) -> dict[str, str]:
    """For each sought key, another key among the known whose tensor is the same, bit for bit."""
    groups = _by_likeness(known)
    stored = {_place(each.tensor): each for each in known} if sources[0] is sources[1] else {}
    originals, trials = {}, []
    for each in sought:
        same = stored.get(_place(each.tensor)) if stored else None
        if same and same.tensor.pieces == each.tensor.pieces:
            originals[each.key] = same.key
            continue
        alike = groups.get(each.likeness, [])[: _MOST_CANDIDATES + 1]
        trials += [(other, each) for other in alike if other.key != each.key]
    confirmed = identical(sources, [(other.tensor, each.tensor) for other, each in trials], executor)
    for other, each in itertools.compress(trials, confirmed):
        originals.setdefault(each.key, other.key)
    return originals


def _by_likeness(tensors: Iterable[Candidate]) -> dict[Hashable, list[Candidate]]:
    groups = defaultdict(list)
    for each in tensors:
        # Many unrelated tensors are all ones or all zeros.
        if each.head is not None:
            groups[each.likeness].append(each)
    return groups


def _place(tensor: Tensor) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.pieces[0] if tensor.pieces else None


def _read_head(source: Source, each: Candidate) -> Head:
    tensor = each.tensor
    try:
        items = Reader(source).read(tensor.window(head_box(tensor.grid, tensor.dtype.itemsize)))
    except DamageError:
        return None
    return heads_of(Rows.of(tensor.dtype, items), tensor.grid)[0]
