"""The one walker of live state: what can be reached from some variables, by name, and how to replace it there.

It reads through the built-in types' own methods, so none of the job's code runs. `gc` would not do: it gives no names.
"""

import contextlib
import ctypes
import functools
import heapq
import itertools
import math
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from .sites import is_users, stack

Members = list[tuple[Any, Any]]

MOST_VISITS = 1000
_bound_at_first: dict[str, int] = {}


class Place(NamedTuple):
    """A value, and where it is kept: under `key` in `holder`, which is a frame, a container or any other object."""

    path: str
    value: Any
    holder: Any = None
    key: Any = None
    own: bool = True
    """False if a library's code looks after it, and not the job's."""
    lasting: bool = True
    """False under a variable that has been bound since the first look, such as a checkpoint that is being made."""

    def assign(self, value: Any) -> None:
        """Put `value` here instead. In a holder that cannot change, such as a tuple, nothing happens."""
        holder, kind = self.holder, type(self.holder)
        if kind is types.GeneratorType:
            holder, kind = holder.gi_frame, types.FrameType
        if kind is types.FrameType:
            _assign_variable(holder, self.key, value)
        elif kind is types.FunctionType and self.key in holder.__code__.co_freevars:
            holder.__closure__[holder.__code__.co_freevars.index(self.key)].cell_contents = value
        elif self.key in attributes(holder):
            setter = setattr if issubclass(kind, type) else object.__setattr__
            setter(holder, self.key, value)
        elif issubclass(kind, dict | list):
            holder[self.key] = value


def user_variables() -> list[Place]:
    """The variables of the job's own running functions, and then its other modules.

    A variable that an inner one hides is named after its function or module, unless it was hidden by an argument.
    """
    found: dict[str, Place] = {}
    arguments: set[str] = set()
    running = {}
    for frame in stack():
        code = frame.f_code
        if not is_users(code.co_filename):
            continue
        running[id(frame.f_globals)] = frame.f_globals
        if frame.f_locals is not frame.f_globals:
            _add_variables(found, code.co_name, frame, frame.f_locals, arguments)
            arguments.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], code.co_freevars)
    for variables in running.values():
        _add_variables(found, str(variables.get("__name__")), variables, variables, arguments)
    if not _bound_at_first:
        _bound_at_first.update((name, id(place.value)) for name, place in found.items())
    places = [
        found[name]._replace(lasting=_bound_at_first.get(name) == id(found[name].value)) for name in sorted(found)
    ]
    others = [(name, module) for name, module in _user_modules(len(sys.modules)) if id(vars(module)) not in running]
    return places + [Place(name, module, lasting=False) for name, module in others]


def _add_variables(found: dict[str, Place], scope: str, holder: Any, variables: Any, arguments: set[str]) -> None:
    for name, value in list(variables.items()):
        if name.startswith("__") or type(value) is types.ModuleType:
            continue
        if name not in found:
            found[name] = Place(name, value, holder, name)
        elif name not in arguments and not (_home(value) and value is found[name].value):
            found.setdefault(f"{scope}.{name}", Place(f"{scope}.{name}", value, holder, name))


@functools.lru_cache(maxsize=1)
def _user_modules(_imported: int) -> list[tuple[str, types.ModuleType]]:
    """By name. The argument is how many modules there are, so that a new import renews the answer."""
    modules = [(name, module) for name, module in sys.modules.copy().items() if type(module) is types.ModuleType]
    return sorted((name, module) for name, module in modules if not name.startswith("__") and attributes(module))


def _home(thing: Any) -> str:
    """The name of a module, or of the one that defines a function or a class. Empty for anything else."""
    kind = type(thing)
    if kind is types.ModuleType:
        return str(vars(thing).get("__name__"))
    return str(thing.__module__) if kind is types.FunctionType or kind is type else ""


def walk(roots: Iterable[Place], parts: Callable[[Any], Members], depth: int) -> Iterator[Place]:
    """Each root, and the `parts` of each in turn, down to `depth` names.

    A thing that is kept in several places is given for each, but its parts only for the nearest. Two processes should
    agree on that, so a place in a list, or one that is not lasting, counts as further off. So does a library's.
    The later an item comes in its collection, the further off is all beneath it: a dataset crowds out no small state.
    """
    queue: list[tuple[float, int, int, float, Place]] = []
    seen: set[int] = set()
    order = itertools.count()

    def add(place: Place, level: int, crowding: float) -> None:
        distance = level + crowding + (not place.own) + 1.5 * (type(place.key) is int) + 3 * (not place.lasting)
        heapq.heappush(queue, (distance, next(order), level, crowding, place))

    for root in roots:
        add(root, 1, 0)
    while queue:
        _, _, level, crowding, place = heapq.heappop(queue)
        yield place
        thing = place.value
        if level == depth or id(thing) in seen or len(seen) >= MOST_VISITS or not (inside := parts(thing)):
            continue
        seen.add(id(thing))
        kind: type = type(thing)
        names = _own_names(kind)
        is_collection = issubclass(kind, (dict, list, tuple, deque))
        for number, (key, part) in enumerate(inside, 1):
            own = place.own if names is None else names is _EVERY or key in names
            inner = Place(f"{place.path}.{key}", part, thing, key, own, place.lasting)
            add(inner, level + 1, crowding + is_collection * math.log2(number))


def members(thing: Any, most: int) -> Members:
    """Up to `most` items, and the attributes or variables that the thing keeps."""
    kind = type(thing)
    if kind is types.GeneratorType:
        return list(thing.gi_frame.f_locals.items()) if thing.gi_frame and is_users(thing.gi_code.co_filename) else []
    if kind is types.FunctionType:
        return _kept_by_function(thing) if is_users(thing.__code__.co_filename) else []
    if kind is types.MethodType:
        return [("self", thing.__self__)]
    if kind is types.ModuleType:
        return [(key, part) for key, part in attributes(thing).items() if _home(part) in ("", _home(thing))]
    if kind is functools.partial:
        return [*enumerate(thing.args), *thing.keywords.items()]
    if issubclass(kind, type):
        return list(attributes(thing).items()) if is_users_class(thing) else []
    named = [(key, part) for key, part in items(thing, most) if type(key) in (str, int)]
    return named + list(attributes(thing).items())


def items(thing: Any, most: int) -> Members:
    """The first entries of a dict, list, tuple or deque, or of a subclass. Anything else has none."""
    kind = type(thing)
    with contextlib.suppress(RuntimeError):  # another thread is changing it
        if issubclass(kind, dict):
            return list(itertools.islice(dict.items(thing), most))
        for base in (list, tuple, deque):
            if issubclass(kind, base):
                return list(enumerate(itertools.islice(base.__iter__(thing), most)))
    return []


def attributes(thing: Any) -> dict[str, Any]:
    """Those in its `__dict__` and its slots, less Python's own. A library's module has none."""
    kind: type = type(thing)
    try:
        found = object.__getattribute__(thing, "__dict__")
    except AttributeError:
        found = {}
    if issubclass(kind, types.ModuleType) and not is_users(found.get("__file__") or "<frozen"):
        return {}
    found = dict(found)
    for slot in _slots(kind):
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(thing)
    return {key: part for key, part in found.items() if not str(key).startswith("__")}


def _kept_by_function(function: types.FunctionType) -> Members:
    """Its attributes, the variables that it encloses, and those default arguments that it can change."""
    code = function.__code__
    defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    found = [(name, part) for name, part in defaults if type(part) in (list, dict, set, deque)]
    found += attributes(function).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet assigned
            found.append((name, cell.cell_contents))
    return found


@functools.lru_cache(maxsize=1024)
def _slots(kind: type) -> list[types.MemberDescriptorType]:
    slotted = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    return [member for base in slotted for member in vars(base).values() if type(member) is types.MemberDescriptorType]


_EVERY: frozenset[str] = frozenset({"*"})
_HOLDERS = ("builtins", "collections", "types", "argparse", "functools", "abc", "typing")


@functools.lru_cache(maxsize=1024)
def _own_names(kind: type) -> frozenset[str] | None:
    """The attributes that the job's own code looks after. None for a plain holder, which is as much its own as kept."""
    bases = [base for base in kind.__mro__ if base.__module__ not in _HOLDERS]
    if not bases:
        return None
    users = [base for base in bases if is_users_class(base)]
    if users == bases:
        return _EVERY
    methods = [method for base in users for method in vars(base).values() if type(method) is types.FunctionType]
    return frozenset(name for method in methods for name in method.__code__.co_names)


def is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ == "__main__" or (file is not None and is_users(file))


def _assign_variable(frame: types.FrameType, name: str, value: Any) -> None:
    variables = frame.f_locals
    variables[name] = value
    if type(variables) is dict:  # before Python 3.13 it is a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
