"""The second pass of `repeat`: during one update, which line changes which generator, and what each op computes."""

import itertools
import sys
from collections import Counter
from types import FrameType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..journal import Journal
from ..sites import is_users, place, stack, user_site
from ..walker import user_variables
from . import random_state
from .graphs import is_capturing
from .tensor_summary import leaves, settle, summaries_of, unobserved
from .variables import TorchSurvey

_MOST_VISITS = 3
_MOST_OPS = 200_000


class OpTrace(TorchDispatchMode):
    """It is never switched off: the process is parked and killed after this update."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._journal = journal
        self._ops = 0
        self._forward_sites: dict[int, str | None] = {}
        self._side_outputs: dict[StorageWeakRef | None, dict[str, Any]] = {}
        self._visits: Counter[str] = Counter()
        self._running: dict[int, tuple[str, dict[str, str]]] = {}
        """For each frame, the line that it is on, and the streams as they were before that."""

    def switch_on(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        sys.settrace(self._on_line)
        for frame in stack():
            if is_users(frame.f_code.co_filename):
                frame.f_trace = self._on_line

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _computes_values(op) and self._ops < _MOST_OPS and not is_capturing():
            self._ops += 1
            # Activation checkpointing runs forward ops during the backward pass, with gradients on.
            forward = torch._C._current_autograd_node() is None or torch.is_grad_enabled()
            with self._journal.guard(), unobserved():
                if forward:
                    self._write_side_outputs_in((args, kwargs))
                self._write_op(str(op), result, hold_back=forward and isinstance(result, tuple))
        return result

    def _write_op(self, name: str, result: Any, *, hold_back: bool) -> None:
        """With `hold_back`, outputs after the first are written only once a forward op reads them.

        The others are scratch for the op's own backward, such as an RNN's workspace or attention's seed and offset,
        and may hold uninitialised memory.
        """
        tensors = leaves(result)
        outputs = summaries_of(tensors, norm=True)
        settle()
        record = {"name": name, **self._origin()}
        if hold_back:
            for key in list(outputs)[1:]:
                if (memory := _memory_of(tensors[key])) is not None:
                    self._side_outputs[memory] = record | {"outputs": [outputs.pop(key)]}
        self._journal.write("op", outputs=list(outputs.values()), **record)

    def _write_side_outputs_in(self, inputs: Any) -> None:
        for tensor in leaves(inputs).values():
            if record := self._side_outputs.pop(_memory_of(tensor), None):
                self._journal.write("op", **record)

    def _origin(self) -> dict[str, Any]:
        if (node := torch._C._current_autograd_node()) is not None:
            # The user's own backward function or hook has a line of its own.
            inside = itertools.takewhile(lambda frame: frame.f_code.co_name != "_engine_run_backward", stack())
            if own := next((frame for frame in inside if is_users(frame.f_code.co_filename)), None):
                return {"site": place(own)}
            return {"node": node.name(), "site": self._forward_sites.get(node._sequence_nr()) or user_site()}
        site = user_site()
        self._forward_sites.setdefault(torch.autograd._get_sequence_nr() - 1, site)
        return {"site": site}

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if not is_users(frame.f_code.co_filename):
            return None
        # Looking is slow, so the later rounds of a loop go unseen.
        site = place(frame)
        wanted = event == "line" and self._visits[site] < _MOST_VISITS
        ended = self._running.pop(id(frame), None)
        if (wanted or ended) and not is_capturing():
            with self._journal.guard(), unobserved():
                states = random_state.snapshot(TorchSurvey(user_variables()).generators)
                if ended:
                    self._note_draws(*ended, states)
                if wanted:
                    self._visits[site] += 1
                    self._running[id(frame)] = site, states
        return self._on_line

    def _note_draws(self, site: str, before: dict[str, str], after: dict[str, str]) -> None:
        for stream, state in after.items():
            # A global generator that merely appears was imported; a private one was made on this line.
            if before.get(stream, None if stream.startswith("var ") else state) != state:
                self._journal.write("draw", stream=stream, state=state, site=site)


def _computes_values(op: Any) -> bool:
    """Fresh memory and views of it hold anything. `lift_fresh` is how values come in from Python and NumPy."""
    name = str(op)
    if "lift_fresh" in name:
        return True
    return not op.is_view and not any(word in name for word in ("empty", "c10d", "resize"))


def _memory_of(tensor: torch.Tensor) -> StorageWeakRef | None:
    """The same for a tensor and all its views, and never reused. None if it has no plain storage."""
    try:
        return StorageWeakRef(tensor.untyped_storage())
    except RuntimeError:
        return None
