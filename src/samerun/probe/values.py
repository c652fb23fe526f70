"""Plain values among the job's variables: how a trace shows them, and how they are put back."""

import hashlib
import math
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from .walker import Place, items

CONTAINERS = (list, tuple, deque, dict, set)
OBJECT, EMPTY = "an object", "a collection of 0"
_SCALARS = frozenset({int, float, bool, str, type(None)})
MOST_SHOWN_ITEMS = 256
_MOST_STORED_ITEMS = 200_000
_MOST_STORED_BYTES = 64 << 20


def is_scalar(thing: Any) -> bool:
    """True for a number, text or None, and for a number of NumPy's."""
    numpy = sys.modules.get("numpy")
    return type(thing) in _SCALARS or (numpy is not None and issubclass(type(thing), (numpy.number, numpy.bool_)))


def shown(value: Any) -> Any:
    """A value for the trace. Text may be a secret, so it is only a digest."""
    kind = type(value)
    if kind is str:
        return f"text {_digest(value)}"
    if issubclass(kind, CONTAINERS):
        plain = _unnamed_scalars(value)
        content = f" ({_digest(repr(plain))})" if plain else ""
        return f"a collection of {length(value)}{content}"
    if not is_scalar(value):
        return OBJECT
    number = value if kind in _SCALARS else value.item()
    is_strict = number is None or (isinstance(number, int | float) and -math.inf < number < math.inf)
    return number if is_strict else str(number)


def length(container: Any) -> int:
    base = next(base for base in CONTAINERS if issubclass(type(container), base))
    return base.__len__(container)


def _unnamed_scalars(container: Any) -> list[Any]:
    """Among its first items. An entry with a name is a value of its own, and a set's order may differ by process."""
    if type(container) is set and len(container) <= MOST_SHOWN_ITEMS:
        return sorted(repr(part) for part in container.copy() if is_scalar(part))
    return [part for key, part in items(container, MOST_SHOWN_ITEMS) if is_scalar(part) and type(key) is not str]


def is_data(thing: Any, size_of: Callable[[Any], int | None]) -> bool:
    """True if it holds only scalars and arrays, and is small enough to store. `size_of` gives an array's bytes."""
    unvisited, total = [thing], 0
    for part in unvisited:
        if issubclass(type(part), CONTAINERS) and type(part).__module__ in ("builtins", "collections"):
            unvisited += [item for _, item in items(part, _MOST_STORED_ITEMS)]
        elif not is_scalar(part):
            size = size_of(part)
            total += _MOST_STORED_BYTES if size is None else size
        if total >= _MOST_STORED_BYTES or len(unvisited) > _MOST_STORED_ITEMS:
            return False
    return True


def put(place: Place, stored: Any) -> None:
    """A container is refilled, since other variables may lead to it too."""
    live = place.value
    if type(live) is not type(stored) or not isinstance(live, list | deque | dict | set):
        place.assign(stored)
        return
    live.clear()
    if isinstance(live, list | deque):
        live.extend(stored)
    else:
        live.update(stored)


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=4).hexdigest()
