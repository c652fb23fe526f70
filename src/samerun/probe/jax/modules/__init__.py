"""Shows the forward pass of a Flax program to `locate`'s recorder or follower."""

from typing import Any

import jax

from ...modules.session import Session
from ...patching import after_import
from . import linen, nnx
from .calls import Calls


def install(session: Session) -> None:
    """For the rest of this process."""
    calls = Calls(session)

    def run_uncompiled(flax: Any) -> None:
        jax.config.update("jax_disable_jit", True)  # under `jit` no module has a value

    after_import("flax", run_uncompiled)
    after_import("flax.linen", lambda module: linen.watch(module, calls))
    after_import("flax.nnx", lambda module: nnx.watch(module, calls))
