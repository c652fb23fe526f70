"""The files by which a watched process tells its launcher how far it is."""

import contextlib
import os

from ..plan import ModulePlan


def mark(plan: ModulePlan, kind: str, ranks: int) -> None:
    """The launcher acts once `ranks` processes have left a marker of this kind."""
    path = _path(plan, kind)
    if plan.is_launched and not os.path.exists(path):
        with open(path, "w") as marker:
            marker.write(str(ranks))


def unmark(plan: ModulePlan, kind: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.remove(_path(plan, kind))


def _path(plan: ModulePlan, kind: str) -> str:
    return os.path.join(plan.folder, f"{kind}{os.getpid()}")
