"""A nested state becomes tensors and leaves, in the same way for every format."""

from collections.abc import Iterable
from typing import Any, Protocol

from samerun.core.checkpoint import KeyPath, Tensor, Value
from samerun.core.errors import UnsupportedError
from samerun.formats.base import limits
from samerun.formats.base.nodes import Array, Attributed, Global, Object, Spelled, attributes_of, resolved

_NUMBERS = frozenset([type(None), bool, int, float])
_PLAIN = _NUMBERS | {str, bytes, Spelled}
_SETS = ("builtins.set", "builtins.frozenset")
_LONGEST_ENTERED_LIST = 100_000
_LEAF_BYTES = 200


class PartContents(Protocol):
    """What a `Part` gathers."""

    tensors: list[Tensor]
    values: list[Value]
    spent: int


def describe_tree(part: PartContents, root: Any, file: str, path: KeyPath = ()) -> None:
    """Add what lies under `root` to the part. `file` is the name in the store of the file that holds its values."""
    _StateWalk(part, file).visit(root, path, sum(len(str(step)) + 8 for step in path))


class _UnspellableError(Exception):
    """It holds a tensor or an object with attributes, which a text would hide."""


class _StateWalk:
    def __init__(self, part: PartContents, file: str) -> None:
        self._part = part
        self._file = file
        self._entered: dict[int, int] = {}

    def visit(self, node: Any, path: KeyPath, weight: int) -> None:
        """`weight` is about the size of `path` in memory."""
        if type(node) not in _PLAIN:
            node = resolved(node)
        kind = type(node)
        self._spend(_LEAF_BYTES + weight + (len(node) if kind in (str, bytes, Spelled) else 0))
        if kind in _PLAIN:
            self._leaf(path, node)
        elif isinstance(node, Array):
            self._part.tensors.append(Tensor(path, node.dtype, node.shape, node.pieces))
            if node.attributes:
                self._enter(node, node.attributes.items(), path, weight)
        elif id(node) in self._entered:
            self._leaf(path, Spelled(f"<the object {len(path) - self._entered[id(node)]} levels up>"))
        elif isinstance(node, dict):
            attributes = attributes_of(node.state) if isinstance(node, Attributed) else {}
            self._mapping(node, node, attributes, path, weight)
        elif kind in (list, tuple):
            self._sequence(node, path, weight)
        elif kind is Object and node.entries is not None and node.items is None:
            extra = {"__args__": node.args} if node.args else {}
            self._mapping(node, node.entries, attributes_of(node.state) | extra, path, weight)
        else:
            try:
                self._leaf(path, Spelled(self._spell(node, 0)))
            except _UnspellableError:
                self._enter(node, _members(node), path, weight)

    def _mapping(
        self, node: Any, entries: dict[Any, Any], attributes: dict[Any, Any], path: KeyPath, weight: int
    ) -> None:
        attributes = {name: value for name, value in attributes.items() if name != "_metadata"}
        members = list(entries.items())
        if attributes:
            members.append(("__dict__", attributes))
        if members:
            self._enter(node, members, path, weight)
        else:
            self._leaf(path, {})

    def _sequence(self, node: Any, path: KeyPath, weight: int) -> None:
        if not node:
            self._leaf(path, [])
        elif len(node) > _LONGEST_ENTERED_LIST and _NUMBERS.issuperset(map(type, node)):
            text = repr(list(node))
            self._spend(4 * len(text))
            self._leaf(path, Spelled(text))
        else:
            self._enter(node, enumerate(node), path, weight)

    def _enter(self, node: Any, members: Iterable[tuple[Any, Any]], path: KeyPath, weight: int) -> None:
        if len(path) >= limits.NESTING:
            raise UnsupportedError(f"the state is nested more than {limits.NESTING} levels deep")
        self._entered[id(node)] = len(path)
        for position, (step, member) in enumerate(members):
            if type(step) not in _PLAIN:
                step = resolved(step)
            if type(step) not in _PLAIN:
                try:
                    step = Spelled(self._spell(step, 0))
                except _UnspellableError:  # A live optimizer's state is keyed by the parameters themselves.
                    step, member = Spelled(f"<entry {position}>"), {"key": step, "value": member}
            self.visit(member, (*path, step), weight + 8 + (len(step) if isinstance(step, str | bytes) else 8))
        self._entered.pop(id(node), None)

    def _leaf(self, path: KeyPath, value: Any) -> None:
        self._part.values.append(Value(path, value, self._file))

    def _spend(self, size: int) -> None:
        self._part.spent += size
        if self._part.spent > limits.DESCRIPTION_BYTES:
            raise UnsupportedError("its keys and plain values expand past the limit of 400 MB (about 1.5 million)")

    def _spell(self, node: Any, depth: int) -> str:
        node = resolved(node)
        kind = type(node)
        self._spend(_LEAF_BYTES // 2)
        if depth > 20:
            raise _UnspellableError
        if kind in _PLAIN or kind is Global:
            text = node.name if kind is Global else repr(node)
        elif kind in (list, tuple):
            text = "[" + ", ".join([self._spell(item, depth + 1) for item in node]) + "]"
        elif kind is Object and node.name in _SETS and node.state is None and node.entries is None:
            text = "{" + ", ".join(sorted(self._spell(item, depth + 1) for item in node.items or ())) + "}"
            text = text if node.items else "set()"
        elif kind is Object and node.called and node.state is node.items is node.entries is None:
            text = f"{self._spell(node.cls, depth + 1)}({self._spell(node.args, depth + 1)[1:-1]})"
        elif isinstance(node, Array | Object | dict):
            raise _UnspellableError
        else:
            raise UnsupportedError(f"the state holds a {kind.__name__}, which cannot be described")
        self._spend(len(text))
        return text


def _members(node: Object) -> list[tuple[Any, Any]]:
    members: list[tuple[Any, Any]] = [("__class__", node.cls)]
    if node.items is None:
        members += enumerate(node.args)
    else:
        members += enumerate(node.items)
    rest = {"__args__": node.items is not None and node.args, "__kwargs__": node.kwargs, "__entries__": node.entries}
    members += [(name, value) for name, value in rest.items() if value]
    return members + list(attributes_of(node.state).items())
