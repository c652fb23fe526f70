"""The pickle machine, without the steps that import or call.

Python's own unpickler cannot be bounded: a few bytes make it allocate gigabytes or overflow the C stack. It also loads
every NumPy array, where this one notes the array's place in the file.
"""

import codecs
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from samerun import kernels
from samerun.formats.base import limits
from samerun.formats.base.blobs import Blob
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Attributed, Deferred, Global, Lazy, Object, Spelled
from samerun.formats.pickles.operands import read_lines, safe_key, sized_value

_LAZY_BYTES = 2048
_LOOKAHEAD = _LAZY_BYTES + 16
_LARGEST_WINDOW = 1 << 20
_SIMPLE_KEYS = frozenset([str, type(None), bool, float, bytes, Object, Spelled])
_U32 = struct.Struct("<I").unpack_from
_I32 = struct.Struct("<i").unpack_from
_F64 = struct.Struct(">d").unpack_from
# The width of the length, and what the bytes are.
_SIZED = {
    **dict.fromkeys(b"X", (4, "text")),
    **dict.fromkeys(b"\x8d", (8, "text")),
    **dict.fromkeys(b"C", (1, "bytes")),
    **dict.fromkeys(b"B", (4, "bytes")),
    **dict.fromkeys(b"\x8e\x96", (8, "bytes")),
    **dict.fromkeys(b"U", (1, "either")),
    **dict.fromkeys(b"T", (4, "either")),
    **dict.fromkeys(b"\x8a", (1, "int")),
    **dict.fromkeys(b"\x8b", (4, "int")),
}
_CONSTANTS = {ord("N"): None, 0x88: True, 0x89: False, ord(")"): ()}


def _no_persistent_ids(identifier: Any) -> Any:
    return Object(Global("pickle.persistent_id"), (identifier,), called=True)


@dataclass
class Machine:
    file: File
    builders: dict[str, Callable[..., Any]]
    """Our own functions that stand in for globals. Each is given the machine, then the call's arguments."""
    persistent: Callable[[Any], Any] = _no_persistent_ids
    steps: int = limits.PICKLE_STEPS
    records: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For classes with very many instances: the attributes to keep. The state is a tuple of them, None where absent."""
    recalled: bytes | None = None
    """If known, a flag for each memo entry that is ever fetched; the others need not be kept."""
    expanded: File | None = None
    """The pickle, if `file` holds it compressed. No piece can point into it then, so its arrays are held in memory."""
    end: int = 0
    """Where the last pickle ended, and the next starts."""
    _spent: int = 0

    def load(self) -> Any:
        with self.file.parsing("the pickle"):
            return self._run()

    def call(self, function: Any, args: Any, called: bool = True) -> Any:
        if type(args) is not tuple:
            raise TypeError("a call's arguments are not a tuple")
        if type(function) is Global and (builder := self.builders.get(function.name)):
            self.spend(4 + len(args) // 16)
            return builder(self, *args)
        self.spend(1)
        return Object(function, args, called)

    def spend(self, items: int) -> None:
        """Count work as so many objects: a few steps can ask for the same large copy again and again."""
        self._spent += items
        if self._spent > self.steps // 2:
            raise self.file.unsupported(f"the pickle is past the limit of {self.steps // 2:,} objects")

    def _run(self) -> Any:
        """One loop, with the commonest steps first. Between any two, the compiled code takes all that it can."""
        file, recalled = self.expanded or self.file, self.recalled
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}
        push, pop, call = stack.append, stack.pop, self.call
        data, base, at, safe, window, memoized = b"", self.end, 0, -1, 16 << 10, 0
        steps_left = self.steps
        compiled = kernels.native and kernels.native.pickle_steps
        tables: tuple[Any, ...] = self.builders, self.records, Global, Object, make_shape, {}
        shared = (stack, marks, memo, *tables, "name", "cls", "state", recalled)
        while steps_left > 0:
            if compiled:
                at, memoized, steps, objects = compiled(shared, data, at, safe, memoized, steps_left - 1)
                steps_left -= steps
                if objects:
                    self.spend(objects)
            steps_left -= 1
            if at > safe:
                base, at, window = base + at, 0, min(2 * window, _LARGEST_WINDOW)
                if base >= file.size:
                    raise file.cut_short(base + 1)
                data = file.read(base, min(window, file.size - base))
                # At the file's end, padding lets the last step be decoded, and the next refill reports the cut.
                safe = len(data) - (1 if base + len(data) == file.size else _LOOKAHEAD)
                data += b"\n" * 16
                if len(memo) + len(stack) + len(marks) > self.steps // 2:
                    break
            code = data[at]
            at += 1
            if code == 0x94:  # MEMOIZE
                if recalled is None or (memoized < len(recalled) and recalled[memoized]):
                    memo[memoized] = stack[-1]
                memoized += 1
            elif code == 0x68:  # BINGET
                push(memo[data[at]])
                at += 1
            elif code == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif code == 0x72:  # LONG_BINPUT
                memo[_U32(data, at)[0]] = stack[-1]
                at += 4
            elif code == 0x6A:  # LONG_BINGET
                push(memo[_U32(data, at)[0]])
                at += 4
            elif code == 0x28:  # MARK
                marks.append(len(stack))
            elif code == 0x85:  # TUPLE1
                stack[-1] = (stack[-1],)
            elif code == 0x52 or code == 0x81:  # REDUCE, NEWOBJ
                args = pop()
                stack[-1] = call(stack[-1], args, code == 0x52)
            elif code in _CONSTANTS:
                push(_CONSTANTS[code])
            elif code == 0x86:  # TUPLE2
                last = pop()
                stack[-1] = (stack[-1], last)
            elif code == 0x7D:  # EMPTY_DICT
                push({})
            elif code == 0x75:  # SETITEMS
                items = _since(stack, marks.pop())
                self._set_items(stack[-1], items)
            elif code == 0x62:  # BUILD
                state = pop()
                self._build(stack[-1], state)
            elif code == 0x4D:  # BININT2
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif code == 0x4A:  # BININT
                push(_I32(data, at)[0])
                at += 4
            elif code == 0x71:  # BINPUT
                memo[data[at]] = stack[-1]
                at += 1
            elif code == 0x74:  # TUPLE
                push(tuple(_since(stack, marks.pop())))
            elif code == 0x8C:  # SHORT_BINUNICODE
                start, at = at + 1, at + 1 + data[at]
                push(data[start:at].decode("utf-8", "surrogatepass"))
            elif code in _SIZED:
                width, kind = _SIZED[code]
                size = int.from_bytes(data[at : at + width], "little")
                start, at = at + width, at + width + size
                if size < _LAZY_BYTES:
                    push(sized_value(data[start:at], kind))
                else:
                    long = file.slice(base + start, size)
                    if self.expanded or kind in ("int", "either"):
                        self.spend(size // 64)
                        push(sized_value(long.read(), kind))
                    else:
                        push(Lazy(Blob(long), kind == "text"))
                    window = 8 << 10
            elif code == 0x47:  # BINFLOAT
                push(_F64(data, at)[0])
                at += 8
            elif code == 0x2E:  # STOP
                self.end = base + at
                return pop()
            elif code == 0x80 or code == 0x95:  # PROTO, FRAME
                at += 1 if code == 0x80 else 8
            elif code in b"cigpILFSVP":
                lines, length = read_lines(file, base + at, data[at : at + _LOOKAHEAD - 16], 2 if code in b"ci" else 1)
                self._textual(chr(code), lines, stack, marks, memo)
                at += length
            else:
                self._rare(code, stack, marks)
        raise file.unsupported(f"the pickle is past the limit of {self.steps:,} steps, or half as many objects")

    def _rare(self, code: int, stack: list[Any], marks: list[int]) -> None:
        match chr(code):
            case "Q":  # BINPERSID
                self.spend(4)
                stack[-1] = self.persistent(stack[-1])
            case "]":
                self.spend(1)
                stack.append([])
            case "a" | "e" | "\x90":  # APPEND, APPENDS, ADDITEMS
                items = _since(stack, len(stack) - 1 if code == ord("a") else marks.pop())
                _append(stack[-1], items)
            case "s":  # SETITEM
                items = _since(stack, len(stack) - 2)
                self._set_items(stack[-1], items)
            case "\x87":  # TUPLE3
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case "\x93":  # STACK_GLOBAL
                stack[-2:] = [Global.named(stack[-2], stack[-1])]
                self.spend(2 + len(stack[-1].name) // 32)
            case "\x92":  # NEWOBJ_EX
                if type(stack[-2]) is not tuple:
                    raise TypeError("a call's arguments are not a tuple")
                stack[-3:] = [Object(stack[-3], stack[-2], kwargs=stack[-1])]
            case "\x8f":  # EMPTY_SET
                self.spend(2)
                stack.append(Object(_SET))
            case "\x91":  # FROZENSET
                self.spend(2)
                stack.append(Object(_SET, items=_since(stack, marks.pop())))
            case "l":
                stack.append(_since(stack, marks.pop()))
            case "d":
                items = _since(stack, marks.pop())
                stack.append({})
                self._set_items(stack[-1], items)
            case "o":  # OBJ
                cls, *args = _since(stack, marks.pop())
                stack.append(self.call(cls, tuple(args)))
            case "0" if not marks or marks[-1] < len(stack):  # POP
                stack.pop()
            case "0" | "1":  # POP_MARK
                del stack[marks.pop() :]
            case "2":
                stack.append(stack[-1])
            case "\x98":  # READONLY_BUFFER
                pass
            case "\x82" | "\x83" | "\x84" | "\x97":
                raise self.file.unsupported("the pickle refers to a registry or to buffers that are not in the file")
            case _:
                raise ValueError(f"it has the unknown step {code:#04x}")

    def _textual(self, code: str, lines: list[bytes], stack: list[Any], marks: list[int], memo: dict[int, Any]) -> None:
        line = lines[0]
        self.spend(2 + len(line) // 32)
        match code:
            case "c":
                stack.append(Global.named(line.decode(), lines[1].decode()))
            case "i":
                args = tuple(_since(stack, marks.pop()))
                stack.append(self.call(Global.named(line.decode(), lines[1].decode()), args))
            case "g":
                stack.append(memo[int(line)])
            case "p":
                memo[int(line) % (1 << 32)] = stack[-1]
            case "I" | "L":
                stack.append(line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L")))
            case "F":
                stack.append(float(line))
            case "S":
                stack.append(sized_value(codecs.escape_decode(line[1:-1])[0], "either"))  # type: ignore[arg-type, unused-ignore]
            case "V":
                stack.append(line.decode("raw-unicode-escape"))
            case "P":
                stack.append(self.persistent(line.decode()))

    def _set_items(self, target: Any, items: list[Any]) -> None:
        if type(target) is Object:
            target.entries = target.entries or {}
            target = target.entries
        keys = items[::2]
        if not _SIMPLE_KEYS.issuperset(map(type, keys)):
            self.spend(8 * sum(type(key) is tuple for key in keys))
            keys = [safe_key(key) for key in keys]
        target.update(zip(keys, items[1::2], strict=True))

    def _build(self, target: Any, state: Any) -> None:
        if type(target) not in (Object, Attributed, Deferred):
            raise TypeError("it sets the state of something that has none")
        if self.records and type(target) is Object and (fields := self.records.get(target.name)):
            self.spend(2)
            state = tuple(map(state.get, fields))
        target.state = state if target.state is None else [target.state, state]


def make_shape(machine: Machine, sizes: Any = ()) -> Any:
    """The builder of a tuple of sizes, such as `torch.Size`. The compiled steps know it."""
    machine.spend(len(sizes) // 8)
    return tuple(sizes)


_SET = Global("builtins.set")


def _since(stack: list[Any], mark: int) -> list[Any]:
    if not 0 <= mark <= len(stack):
        raise IndexError("its stack is too short")
    items = stack[mark:]
    del stack[mark:]
    return items


def _append(target: Any, items: list[Any]) -> None:
    if type(target) is Object:
        target.items = target.items or []
        target = target.items
    target.extend(items)
