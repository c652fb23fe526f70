"""Experiments, as a process sees them: one stores its state at certain moments, and another takes parts of it over.

A moment is named by the framework's probe, within an update that is counted from the snapshot's first. A part is a
dict, by name, of anything that can be pickled. Only the job's own processes read these files.
"""

import os
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .plan import Plan


class Part(NamedTuple):
    """One kind of live state, such as the optimizer's."""

    take: Callable[[], Mapping[str, Any]]
    put: Callable[[dict[str, Any]], None]
    """It is given some or all of what `take` gave in another process."""


def store(folder: str, rank: int, update: int, moment: str, part: str, values: Mapping[str, Any]) -> None:
    os.makedirs(folder, exist_ok=True)
    with open(_path(folder, rank, update, moment, part), "wb") as file:
        pickle.dump(dict(values), file)


def exchange(plan: Plan, rank: int, update: int, moment: str, name: str, part: Part) -> None:
    """Put back or store this part, as the plan asks. `update` is the process's number of the one being made."""
    for order in plan.put_back:
        path = _path(order.snapshot, rank, update - 1, moment, name)
        if order.part == name and update <= order.updates and os.path.exists(path):
            with open(path, "rb") as file:
                stored = pickle.load(file)
            part.put({key: stored[key] for key in order.names or stored if key in stored})
    if plan.snapshot and update >= plan.snapshot:
        store(plan.snapshot_folder, rank, update - plan.snapshot, moment, name, part.take())


def _path(folder: str, rank: int, update: int, moment: str, part: str) -> str:
    return os.path.join(folder, f"{rank}-{update}-{moment}-{part}.pickle")
