"""Python's own types, so that every pickle protocol and Python version gives one description."""

import posixpath
from collections.abc import Callable
from typing import Any

from samerun.formats.base import limits
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.nodes import Attributed, Global, Lazy, Object, Spelled
from samerun.formats.pickles.machine import Machine
from samerun.formats.pickles.operands import safe_key


def _ordered_dict(machine: Machine, pairs: Any = ()) -> Attributed:
    machine.spend(8 * len(pairs))
    return Attributed((safe_key(key), value) for key, value in pairs)


def _set(machine: Machine, items: Any = ()) -> Object:
    machine.spend(len(items))
    return Object(Global("builtins.set"), items=list(items))


def _counter(machine: Machine, counts: Any = None) -> Attributed:
    machine.spend(len(counts or ()))
    return Attributed((counts or {}).items())


def _bytes(machine: Machine, text: Any = b"", encoding: Any = "latin1") -> Any:
    if encoding not in ("latin1", "latin-1"):
        return Object(Global("_codecs.encode"), (text, encoding), called=True)
    if type(text) is Lazy and text.text:
        return Lazy(Blob(text.blob.file, Wrapping("latin1", text.blob.file.size)))
    if type(text) in (bytes, Lazy):
        return text
    machine.spend(len(text) // 8)
    return text.encode("latin1")


def _getattr(machine: Machine, owner: Any, name: Any) -> Any:
    if type(owner) is Global and type(name) is str and len(owner.name) < limits.NESTING:
        machine.spend(len(name) // 32)
        return Global(f"{owner.name}.{name}")
    return Object(Global("builtins.getattr"), (owner, name), called=True)


def _reconstructor(machine: Machine, cls: Any, base: Any, state: Any) -> Any:
    """Protocols 0 and 1 make every instance with this."""
    if isinstance(state, dict):
        return Object(cls, entries=state)
    if type(state) is list:
        return Object(cls, items=state)
    if state is None:
        return Object(cls)
    return Object(cls, state if type(state) is tuple else (state,))


def _path(machine: Machine, *steps: Any) -> Any:
    """Python 3.11 pickles a path's parts, and later versions its text. pathlib would add 5 ms to opening any DCP."""
    if not all(type(step) is str for step in steps):
        return Object(Global("pathlib.Path"), steps, called=True)
    machine.spend(sum(map(len, steps)))
    path = posixpath.join("", *steps)
    slashes = len(path) - len(path.lstrip("/"))
    root = "//" if slashes == 2 else "/" * min(slashes, 1)
    text = root + "/".join(step for step in path.split("/") if step not in ("", "."))
    return Spelled(f"Path({text or '.'!r})")


BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": _ordered_dict,
    "collections.defaultdict": lambda machine, factory=None: Attributed(),
    "collections.Counter": _counter,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "_codecs.encode": _bytes,
    "builtins.getattr": _getattr,
    "copyreg._reconstructor": _reconstructor,
    "copyreg.__newobj__": lambda machine, cls, *args: Object(cls, args),
    "pathlib.PosixPath": _path,
    "pathlib.PurePosixPath": _path,
}
