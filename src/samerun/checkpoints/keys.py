"""The names under which tensors and values are paired: their keys, after `--a-root`, `--b-root` and `--rename`."""

import re
from collections.abc import Iterable, Sequence

import msgspec

from samerun.core import words
from samerun.core.checkpoint import Checkpoint, KeyPath, Tensor, Value, join_key
from samerun.core.errors import UsageError

# Marks the parts that a rule put in, so that later rules leave them alone and two rules can swap names.
_FRESH = "\0"


class Entry(msgspec.Struct, frozen=True, gc=False):
    key: str
    item: Tensor | Value
    original: str


def entries(checkpoint: Checkpoint, *, tensors_only: bool) -> list[Entry]:
    values = _tensor_attributes(checkpoint) if tensors_only else checkpoint.values
    items: list[Tensor | Value] = [*checkpoint.tensors, *values]
    keys = [join_key(item.path) for item in items]
    return list(map(Entry, keys, items, keys))


def _tensor_attributes(checkpoint: Checkpoint) -> list[Value]:
    """The plain values that are part of a tensor, such as a quantized tensor's scale."""
    if not checkpoint.values:
        return []
    paths = {value.path for value in checkpoint.values}
    objects = [path[:-1] for path in paths if path[-1:] == ("__class__",)]
    # A tensor subclass that wraps other tensors is described as an object with a dtype and a shape.
    wrappers = {path for path in objects if (*path, "dtype") in paths and (*path, "shape") in paths}
    owners = wrappers | {tensor.path for tensor in checkpoint.tensors}
    return [value for value in checkpoint.values if not owners.isdisjoint(_parents(value.path))]


def _parents(path: KeyPath) -> list[KeyPath]:
    return [path[:length] for length in range(len(path))]


def under(root: str | None, side: list[Entry], name: str) -> list[Entry]:
    """The entries in a subtree, named from there."""
    root = (root or "").strip(".")
    if not root:
        return side
    inside = [Entry(e.key[len(root) + 1 :], e.item, e.original) for e in side if _is_under(root, e)]
    if not inside:
        raise UsageError(f"{name} has nothing under {root}. It has: {top_level(e.key for e in side)}")
    return inside


def outside(root: str | None, side: list[Entry]) -> list[Entry]:
    root = (root or "").strip(".")
    if not root:
        return []
    return [entry for entry in side if not _is_under(root, entry)]


def _is_under(root: str, entry: Entry) -> bool:
    return f"{entry.original}.".startswith(f"{root}.")


def top_level(keys: Iterable[str]) -> str:
    return words.some(list(dict.fromkeys(key.partition(".")[0] for key in keys)), 8) or "nothing"


def renamed(a: list[Entry], b: list[Entry], rules: Sequence[str]) -> tuple[list[Entry], list[Entry], list[str]]:
    """Both sides after the rules, and the rules that matched no key.

    A rule that removes parts applies to both sides. Any other applies to A, or to B where it matches nothing in A.
    """
    if not rules:
        return a, b, []
    sides = [_dotted(a), _dotted(b)]
    unused = []
    for rule in rules:
        pattern, new = _parse(rule)
        matching = [keys for keys in sides if any(map(pattern.search, keys))]
        for keys in matching[:1] if new else matching:
            keys[:] = [pattern.sub(new, key) for key in keys]
        if not matching:
            unused.append(rule)
    return _with_keys(a, sides[0]), _with_keys(b, sides[1]), unused


def _dotted(side: list[Entry]) -> list[str]:
    return [f".{entry.key}." for entry in side]


def _with_keys(side: list[Entry], dotted: list[str]) -> list[Entry]:
    keys = [key.replace(f".{_FRESH}", ".")[1:-1] for key in dotted]
    return [Entry(key, entry.item, entry.original) for entry, key in zip(side, keys, strict=True)]


def _parse(rule: str) -> tuple[re.Pattern[str], str]:
    """A pattern and its replacement, for keys with a dot at each end."""
    old, equals, new = rule.partition("=")
    anchored = old.startswith("^")
    old, new = old.removeprefix("^").strip("."), new.strip(".")
    if not equals or not (old or new):
        raise UsageError(f"--rename takes OLD=NEW, such as gamma=weight or module.= and not {rule!r}")
    start = "^" if anchored or not old else ""
    pattern = start + re.escape(f".{old}" if old else "") + r"(?=\.)"
    parts = new.replace("\\", r"\\").split(".") if new else []
    return re.compile(pattern), "".join(f".{_FRESH}{part}" for part in parts)
