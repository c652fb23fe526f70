"""One process's watcher: made when a model is first called, and kept from ever breaking the program."""

import atexit
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ..plan import ASKING, ModulePlan
from .follower import ModuleFollower
from .interface import Generators, PendingUpdate
from .markers import mark
from .partners import answer_path
from .recorder import ModuleRecorder
from .recording import BudgetError, Record, Unwatched
from .values import Array
from .watcher import ModuleWatcher

_POLL_SECONDS = 0.02


class Session:
    def __init__(self, plan: ModulePlan, ask: Callable[[int], None] | None = None) -> None:
        """`ask` pairs the model of that number through its weights. By default the launcher is asked to."""
        self.plan = plan
        self.compiles = False
        self.on_end: list[Callable[[], object]] = []
        self._ask = ask or self._ask_launcher
        self._watcher: ModuleWatcher | None = None
        self._is_paused = False
        self._pid = 0
        self._is_over = False

    def use(self, process: Callable[[], Record], read: Callable[[], Array], write: Callable[[Array], None]) -> None:
        """How the framework describes this process, and reads and sets its random state."""
        self._process = process
        self._generators = Generators(read, write)

    @property
    def is_on(self) -> bool:
        """False once the watch has ended, and in a forked child such as a loader's worker."""
        if self._watcher is None or self._is_paused:
            return not self._is_paused
        return not self._watcher.has_ended and self._pid == os.getpid()

    @property
    def watcher(self) -> ModuleWatcher:
        if self._watcher is None:
            process = self._process() | {"compiles": self.compiles}
            self._pid = os.getpid()
            if self.plan.reference:
                self._watcher = ModuleFollower(self.plan, process, self._generators, self._ask)
            else:
                self._watcher = ModuleRecorder(self.plan, process, self._generators)
        return self._watcher

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """An error within it ends the watch, and is recorded. Once the watch has ended, a launched program waits."""
        try:
            # A program's infinities are ours to report, not NumPy's to warn of or, after `np.seterr`, to raise.
            with np.errstate(all="ignore"):
                yield
        except BudgetError:
            self.watcher.end("budget")
        except OSError as error:
            self.watcher.end("error", f"{error.strerror or error}, in {self.plan.folder}")
        except Exception as error:
            traceback.print_exc()
            self.watcher.end("error", f"{type(error).__name__}: {error}")
        if self._watcher and self._watcher.has_ended and not self._is_over:
            self._is_over = True
            self._after_end(self._watcher)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def note_unwatched(self, reason: Unwatched) -> None:
        if self._watcher and self.is_on:
            with self.guard():
                self._watcher.note_unwatched(reason)

    def finish(self, gradients: Callable[[], Mapping[str, PendingUpdate]]) -> None:
        if self._watcher and self.is_on:
            with self.guard():
                self._watcher.finish(gradients)

    def at_exit(self, gradients: Callable[[], Mapping[str, PendingUpdate]]) -> None:
        atexit.register(self.finish, gradients)

    def _after_end(self, watcher: ModuleWatcher) -> None:
        for callback in self.on_end:
            callback()
        if watcher.ending in ("budget", "error") and not self.plan.is_launched:
            print(
                f"samerun: the recording of modules stopped at step {watcher.step}: {watcher.ending}", file=sys.stderr
            )
        # Going on, it might be killed in the middle of a save.
        while self.plan.is_launched and watcher.ending != "exit":
            time.sleep(1)

    def _ask_launcher(self, index: int) -> None:
        assert self.plan.answers
        mark(self.plan, f"{ASKING}{index}-", self.watcher.world)
        while not os.path.exists(answer_path(self.plan.answers, index)):
            time.sleep(_POLL_SECONDS)
