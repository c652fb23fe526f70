"""Gathers the calls that make up one update, and writes them as one record.

Most jobs take the gradients and apply them in one call. Otherwise the step stays open until a later call changes the
weights, or until they turn out to have been changed by hand.
"""

import atexit
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from .. import generators, keras, values
from ..environment import common_environment
from ..updates import Updates
from . import trees
from .arguments import Arguments
from .parts import CallParts
from .roles import Role, Roles
from .variables import JaxSurvey

_MOST_CALLS = 256
_MANY_SAMPLES = 32
_ORBAX_THREADS = ("async_save", "save_finalize")
_PATIENCE_SECONDS = 600


@dataclass
class _OpenUpdate:
    """What is known so far of the update being made."""

    record: dict[str, Any]
    held: dict[str, Any]
    """The trained weights, as the step began."""
    copies: dict[str, Any]
    gradients: list[Any] = field(default_factory=list)
    is_complete: bool = False
    calls: list[dict[str, Any]] = field(default_factory=list)


class JaxRecorder:
    def __init__(self, updates: Updates) -> None:
        self.journal = updates.journal
        self._updates, self._plan = updates, updates.plan
        self._step: _OpenUpdate | None = None
        self._summaries = trees.SummaryCache()
        atexit.register(self.close_step)
        if updates.files:
            updates.files.before_write.append(self.close_step)

    def weights_among(self, leaves: list[Any]) -> dict[int, str]:
        """The places and names of those leaves whose gradients were taken, and are yet to be applied."""
        step = self._step
        names = {id(weight): name for name, weight in step.held.items()} if step and not step.is_complete else {}
        return {place: names[id(leaf)] for place, leaf in enumerate(leaves) if id(leaf) in names}

    def gradients_among(self, leaves: list[Any]) -> set[int]:
        known = set(map(id, self._step.gradients if self._step else ()))
        return {place for place, leaf in enumerate(leaves) if id(leaf) in known}

    @property
    def awaits_update(self) -> bool:
        return self._step is not None and not self._step.is_complete

    def gradient_call(self, function: Callable[..., Any], label: str, arguments: Arguments, roles: Roles) -> Any:
        call = None
        if not self._goes_on(arguments, roles):
            self.close_step()
        with self.journal.guard():
            call = self._begin_call(label, arguments, roles)
        result = arguments.pass_to(function)
        with self.journal.guard():
            if call:
                self._end_call(call, arguments, roles, jax.tree_util.tree_leaves(result))
        # A job's first call may only be there to compile the function. The next one tells.
        is_due = self._updates.count or 1 in (self._plan.park, self._plan.terminate) or self._plan.mid_save
        if roles.updates and is_due:
            self.close_step()
        return result

    def applying_call(self, function: Callable[..., Any], arguments: Arguments, roles: Roles) -> Any:
        """A call that is given the optimizer's state, or returns the new weights, or both."""
        step, names = self._step, self.weights_among(arguments.leaves)
        assert step
        with self.journal.guard():
            state = set(map(id, _given(arguments, roles, Role.STATE).values()))
            for name in [name for name, copy in step.copies.items() if id(copy) in state]:
                step.record["copies"].pop(name, None)
            parts = CallParts(arguments, roles)
            moment = f"apply{len(step.record['state'])}"
            if self._updates.is_resume_point:
                self._updates.exchange(moment, {"optimizer": parts.of(Role.STATE)})
            self._note_optimizer(step, parts, arguments, roles)
        result = arguments.pass_to(function)
        if roles.updates:
            with self.journal.guard():
                self._note_update(step, names, roles, jax.tree_util.tree_leaves(result))
            self.close_step()
        return result

    def close_step(self) -> None:
        """Write the open step, if there is one. The job's signal handler may raise from here."""
        step, self._step = self._step, None
        if step is None:
            return
        with self.journal.guard():
            unchanged = {name: step.record["weights"][name] for name in step.held}
            self._updates.write({"after": unchanged, "calls": step.calls[-_MOST_CALLS:]} | step.record, _environment)
        if self._updates.count == self._plan.park:
            _wait_for_saves()
        self._updates.move_on()

    def _goes_on(self, arguments: Arguments, roles: Roles) -> bool:
        """True if this call starts from the same weights as the open step: it accumulates, or that was a warm-up."""
        step = self._step
        weights = {roles.names[place]: arguments.leaves[place] for place in roles.trained}
        if step is None or weights.keys() != step.held.keys():
            return False
        if any(weight is not step.held[name] for name, weight in weights.items()):
            return False
        if step.is_complete or roles.updates:
            self._step = None
        return True

    def _begin_call(self, label: str, arguments: Arguments, roles: Roles) -> dict[str, Any]:
        updates, survey = self._updates, JaxSurvey()
        parts = CallParts(arguments, roles, survey)
        if self._step is None:
            if self._waits_for_saves():
                _wait_for_saves()
            updates.list_files()
            updates.about_to_update()
            if updates.is_resume_point:
                updates.exchange("begin", parts.state())
        if updates.is_experiment:
            moment = f"call{len(self._step.calls) if self._step else 0}"
            updates.exchange(moment, {"batch": parts.of(Role.INPUT), "draws": parts.streams()})
        if updates.is_resume_point and self._plan.put_back:
            survey = JaxSurvey()
        # After a restart, a lost average may be the very same arrays as the weights.
        known = () if self._plan.restart and not updates.count else set(map(id, arguments.leaves))
        keys, copies, others = survey.sorted_leaves([np.shape(arguments.leaves[at]) for at in roles.trained], known)
        if self._step is None:
            self._step = self._new_step(label, arguments, roles, survey, copies, others)
        self._note_optimizer(self._step, parts, arguments, roles)
        sources = generators.global_generators() | survey.generators
        streams = {stream: generators.digest(generators.read(source)) for stream, source in sources.items()}
        keys = {path: key for path, key in keys.items() if path not in roles.names} | _given(arguments, roles, Role.KEY)
        return {
            "module": label,
            "rng": streams | {f"var {name}": trees.key_digest(key) for name, key in keys.items()},
            "buffers": self._summaries.of(_given(arguments, roles, Role.BUFFER)),
            "evaluating": [],
            "inputs": self._summaries.of(_given(arguments, roles, Role.INPUT), norm=True, samples=_MANY_SAMPLES),
            "keys": list(keys),
        }

    def _new_step(
        self, label: str, arguments: Arguments, roles: Roles, survey: JaxSurvey, copies: Any, others: Any
    ) -> _OpenUpdate:
        in_full, summaries = self._updates.in_full, self._summaries
        held = {roles.names[place]: arguments.leaves[place] for place in roles.trained}
        on_cpu = jax.default_backend() == "cpu"
        record: dict[str, Any] = {
            "optimizer": f"{label}({next(iter(held))})",
            "framework": "keras" if keras.running_model() else "jax",
            "inner_steps": roles.inner_steps,
            "precision": "half" if roles.half else "full" if on_cpu else "tf32",
            "weights": summaries.of(_given(arguments, roles, Role.WEIGHT)),
            "copies": summaries.of(copies | _given(arguments, roles, Role.COPY), whole=in_full),
            "arrays": summaries.of(others | _given(arguments, roles, Role.OTHER), whole=in_full),
            "numbers": {path: values.shown(place.value) for path, place in survey.values.items()},
            "epoch": survey.epoch,
            "state": {},
            "settings": {},
            "losses": [],
        }
        if in_full:
            foreign = [path for path, place in survey.values.items() if not place.own]
            record["foreign"] = foreign + [path for path in others if not survey.arrays[survey.leaves[path].root].own]
            record["partly_seen"] = survey.partly_seen()
        return _OpenUpdate(record, held, copies)

    def _note_optimizer(self, step: _OpenUpdate, parts: CallParts, arguments: Arguments, roles: Roles) -> None:
        if self._plan.put_back:
            self._updates.exchange("update", {"schedule": parts.of(Role.SETTING)._replace(take=dict)})
        settings = _given(arguments, roles, Role.SETTING)
        step.record["settings"] |= {name: values.shown(trees.on_host(leaf)[()]) for name, leaf in settings.items()}
        # Elsewhere a few samples do: the weights show what the state did to them.
        step.record["state"] |= self._summaries.of(_given(arguments, roles, Role.STATE), whole=self._updates.in_full)

    def _end_call(self, call: dict[str, Any], arguments: Arguments, roles: Roles, outputs: list[Any]) -> None:
        step = self._step
        assert step
        step.record["rng"] = _streams_after(call["rng"], call.pop("keys"), roles, outputs)
        step.record["losses"] += [trees.summary(outputs[place], norm=True) for place in roles.losses]
        step.record["backwards"] = len(step.calls) + 1
        buffers = {name: outputs[roles.carried[place]] for name, place in roles.places(Role.BUFFER).items()}
        step.record["buffers"] = self._summaries.of(buffers)
        results = {str(place): outputs[place] for place in roles.outputs}
        call["outputs"] = self._summaries.of(results, norm=True, samples=_MANY_SAMPLES)
        step.calls.append(call)
        if roles.updates:
            self._note_update(step, dict(enumerate(roles.names)), roles, outputs)
        else:
            gradients = {roles.names[place]: outputs[output] for place, output in roles.trained.items()}
            step.gradients = list(gradients.values())
            step.record["gradients"] = self._summaries.of(gradients, norm=True)

    def _note_update(self, step: _OpenUpdate, names: dict[int, str], roles: Roles, outputs: list[Any]) -> None:
        step.is_complete = True
        step.record["after"] = self._summaries.of({names[at]: outputs[output] for at, output in roles.trained.items()})
        # A process that stops in or after a save makes no further update, which would show what it saved.
        if self._updates.in_full and (self._plan.mid_save or self._plan.terminate):
            state = {name: outputs[roles.carried[place]] for name, place in roles.places(Role.STATE).items()}
            step.record["state_after"] = self._summaries.of(state, whole=True)

    def _waits_for_saves(self) -> bool:
        """The straight run shows which step each save belongs to, and a kill inside one has to meet that very save.

        The other runs are left to race with their saves.
        """
        plan = self._plan
        return bool(plan.mid_save) or (bool(plan.out) and not (plan.restart or plan.park or plan.terminate))


def _given(arguments: Arguments, roles: Roles, role: Role) -> dict[str, Any]:
    return {name: arguments.leaves[place] for name, place in roles.places(role).items()}


def _streams_after(before: dict[str, str], keys: list[str], roles: Roles, outputs: list[Any]) -> dict[str, str]:
    """Drawing from a key does not change it, so one that the step uses is marked.

    A key that the step does not hand on may come from any of the job's other `keys`, so those are marked with it.
    """
    used = roles.places(Role.KEY)
    marked = keys if any(place not in roles.carried for place in used.values()) else used
    after = before | {f"var {name}": before[f"var {name}"] + "+" for name in marked}
    for name, place in used.items():
        following = trees.key_digest(outputs[roles.carried[place]]) if place in roles.carried else None
        if following and following != before[f"var {name}"]:
            after[f"var {name}"] = following
    return after


def _wait_for_saves() -> None:
    for thread in threading.enumerate():
        if thread.name in _ORBAX_THREADS and thread is not threading.current_thread():
            thread.join(_PATIENCE_SECONDS)


def _environment() -> dict[str, Any]:
    devices = jax.local_devices()
    found = common_environment(("jax", "jaxlib", "numpy", "flax", "optax", "orbax.checkpoint", "keras"))
    return found | {"devices": f"{len(devices)} {devices[0].device_kind}", "x64": jax.config.jax_enable_x64}
