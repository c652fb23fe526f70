"""Which files of the output folder the job reads and writes, and stopping it halfway through a save."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import stopping
from .folder import Stamp, changes, listing
from .journal import Journal, rank
from .patching import after_import, wrap
from .plan import MidSaveKill

# These work from compiled code, and so raise no audit event: the function, and its path's position and keyword.
_UNAUDITED = {
    "torch": [("write", "save", 1, "f")],
    "safetensors.torch": [("write", "save_file", 1, "filename"), ("read", "load_file", 0, "filename")],
    "safetensors.numpy": [("write", "save_file", 1, "filename"), ("read", "load_file", 0, "filename")],
}
_EVENTS = {"open": "open", "os.rename": "rename", "os.remove": "remove", "shutil.rmtree": "remove"}


class FileHooks:
    """The listing says what was written, since any code may write. Events say in which order, and by whom."""

    def __init__(self, out: str, mid_save: MidSaveKill | None, journal: Journal) -> None:
        self._out, self._mid_save, self._journal = out, mid_save, journal
        self._seen = listing(out)
        self._update = self._writes = 0
        self.own_writes = 0
        """How many the main thread has made in all."""
        self.before_write: list[Callable[[], None]] = []
        """The main thread calls these first. A probe that notices updates only afterwards catches up in one."""
        sys.addaudithook(self._audit)
        for module in _UNAUDITED:
            after_import(module, self._watch)

    def changed(self) -> dict[str, Stamp]:
        before, self._seen = self._seen, listing(self._out)
        return changes(before, self._seen)

    def after_update(self, update: int) -> None:
        self._update, self._writes = update, 0
        self._stop_if_due()

    def _watch(self, module: Any) -> None:
        def call(
            op: str, position: int, keyword: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
        ) -> Any:
            self._on(op, args[position] if len(args) > position else kwargs.get(keyword))
            return original(*args, **kwargs)

        for op, function, position, keyword in _UNAUDITED[module.__name__]:
            wrap(module, function, functools.partial(call, op, position, keyword))

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if (op := _EVENTS.get(event)) == "open":
            self._on(_purpose(arguments[2]), arguments[0])
        elif op:
            self._on(op, *arguments[: 2 if op == "rename" else 1])

    def _on(self, op: str, path: Any, target: Any = None) -> None:
        with self._journal.guard():
            name, renamed = self._name(path), self._name(target)
            if op == "read":
                name = name and (self._name(os.path.realpath(path)) or name)  # `latest` is often a link
                if name and os.path.isfile(path):
                    self._journal.once("read", file=name)
            elif op == "append":
                if name:
                    self._journal.once("write", op=op, rank=rank(), file=name, to=None, update=0, background=False)
            elif (renamed or name) and not (op == "write" and os.path.isdir(path)):
                background = threading.current_thread() is not threading.main_thread()
                if not background:
                    for catch_up in self.before_write:
                        catch_up()
                    self.own_writes += 1
                self._writes += 1
                fields = {"file": name, "to": renamed, "update": self._update, "background": background}
                self._journal.write("write", op=op, rank=rank(), **fields)
                self._stop_if_due()

    def _name(self, path: Any) -> str | None:
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        whole = os.path.abspath(os.fsdecode(path))
        return whole[len(self._out) + 1 :] if whole.startswith(self._out + os.sep) else None

    def _stop_if_due(self) -> None:
        if self._mid_save and (self._update, rank(), self._writes) == self._mid_save[:3]:
            if self._mid_save.size is None:
                stopping.park(self._journal.folder)
            self._journal.closed = True  # it would hit the limit itself
            stopping.park_at_size(self._journal.folder, self._mid_save.size)


def _purpose(flags: int) -> str:
    if flags & os.O_APPEND:
        return "append"
    return "write" if flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT) else "read"
