"""The part of the probe that watches JAX.

A step's whole state is in the arguments of jitted functions. `flow` reads from a function's jaxpr what becomes of each
argument, `roles` sorts the arguments by that, and `recorder` writes them down, or replaces them in an experiment.
"""

from typing import Any

from ..updates import Updates


def install(jax: Any, updates: Updates) -> None:
    def stand_down(error: Exception) -> None:
        reason = f"the probe's hooks do not fit JAX {jax.__version__} ({type(error).__name__}: {error})"
        updates.journal.write("error", text=reason[:300], stood_down=True)

    try:
        from .hooks import Hooks
        from .recorder import JaxRecorder

        Hooks(JaxRecorder(updates), stand_down).connect()
    except Exception as error:  # the hooks are private, so a release may break them in any way
        stand_down(error)
