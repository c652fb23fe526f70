"""A parsed state is made of Python's own containers and scalars, and of these."""

from typing import Any

import msgspec

from samerun.core.boxes import Shape
from samerun.core.dtypes import DType
from samerun.core.pieces import Piece
from samerun.formats.base.blobs import Blob

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "__mp_main__": "__main__", "exceptions": "builtins"}
_OLD_NAMES = {"builtins.xrange": "builtins.range", "builtins.unicode": "builtins.str", "builtins.long": "builtins.int"}


class Spelled(str):
    """A value with no plain form, written out in full. It never equals the text that it reads as."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spelled) and str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __repr__(self) -> str:
        return str.__str__(self)


class Computation(Spelled):
    """A graph that a file keeps beside its weights. A format that holds only weights does not lack it."""

    __slots__ = ()


class Array(msgspec.Struct, eq=False):
    """A tensor that has no key yet."""

    dtype: DType
    shape: Shape
    pieces: list[Piece]
    attributes: dict[Any, Any] | None = None


class Lazy(msgspec.Struct, eq=False):
    """A long string or bytes object that has not been read."""

    blob: Blob
    text: bool = False

    def read(self) -> bytes | str:
        data = self.blob.open().read()
        return data.decode("utf-8", "surrogatepass") if self.text else data


class Global(msgspec.Struct, frozen=True):
    """The name of a class, function or constant. It is never imported."""

    name: str

    @classmethod
    def named(cls, module: str, name: str) -> "Global":
        """Under one name, whichever protocol and version of Python or NumPy wrote it."""
        if type(module) is not str or type(name) is not str:
            raise TypeError("a global's name is not text")
        module = _OLD_MODULES.get(module, module).replace("numpy.core.", "numpy._core.").removesuffix("._local")
        full = f"{module}.{name}"
        return cls(_OLD_NAMES.get(full, full))


class Object(msgspec.Struct, eq=False):
    """What calling `cls` would have made, and what was then done to it."""

    cls: Any
    args: tuple[Any, ...] = ()
    called: bool = False
    """Made by a call, as enums and paths are, rather than as an instance to fill in."""
    state: Any = None
    items: list[Any] | None = None
    entries: dict[Any, Any] | None = None
    kwargs: dict[Any, Any] | None = None

    @property
    def name(self) -> str:
        return self.cls.name if type(self.cls) is Global else ""


class Attributed(dict[Any, Any]):
    """An OrderedDict, which can carry attributes."""

    state: Any = None


class Deferred(msgspec.Struct, eq=False):
    """An object whose meaning is known only once its state is set. `finish(self)` gives the node that it stands for."""

    finish: Any
    args: tuple[Any, ...]
    state: Any = None
    result: Any = None

    def resolve(self) -> Any:
        if self.finish:
            finish, self.finish = self.finish, None
            self.result = finish(self)
        return self.result


def resolved(node: Any) -> Any:
    if type(node) is Deferred:
        node = node.resolve()
    return node.read() if type(node) is Lazy else node


def attributes_of(state: Any) -> dict[Any, Any]:
    """An object's state as names and values. With slots, the state is a pair of such dicts."""
    if state is None or isinstance(state, dict):
        return state or {}
    if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):
        first, second = state
        if first is None or (isinstance(first, dict) and first.keys().isdisjoint(second)):
            return {**(first or {}), **second}
    return {"__state__": state}
