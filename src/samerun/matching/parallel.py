"""Working on many tensors, on threads where that pays."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from samerun.core.work import run_units, usable_cores
from samerun.matching.weights import Weight

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_SMALL = 1 << 17  # on fewer elements, threads only hand the GIL back and forth
_MOST_THREADS = 8  # each holds two tiles


def each_result(
    function: Callable[[_Item], _Result], items: Iterable[_Item], weight: Callable[[Any], Weight] = lambda item: item
) -> Iterator[tuple[_Item, _Result]]:
    """Each item with its result, in an order that does not depend on timing. `weight` is what an item reads."""
    cores, threaded, readers = usable_cores(), [], 1
    for item in items:
        read = weight(item)
        is_remote = read.source.readers > cores
        if is_remote or read.size >= _SMALL:
            threaded.append(item)
            readers = max(readers, read.source.readers)
        else:
            yield item, function(item)
    if threaded:
        yield from run_units(function, threaded, threads=min(readers, _MOST_THREADS))
