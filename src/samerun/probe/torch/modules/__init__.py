"""Shows a torch program's modules, losses and updates to `locate`'s recorder or follower."""

from contextlib import ExitStack

import torch

from ...modules.session import Session
from ...torch_version import refusal
from .calls import watch_calls
from .compiled import watch_compiler
from .models import KnownModels
from .process import describe_process, read_random_state, write_random_state
from .steps import StepHooks


def install(session: Session) -> None:
    """For the rest of this process."""
    if reason := refusal(torch.__version__):
        raise RuntimeError(reason)
    steps = attach(session, ExitStack())
    watch_compiler(session)
    session.at_exit(steps.gradients)


def attach(session: Session, undo: ExitStack, model: torch.nn.Module | None = None) -> StepHooks:
    """Until `undo` is closed. `model` is watched even if it has no weights."""
    models = KnownModels(model)
    models.track(undo)
    session.use(describe_process, read_random_state, write_random_state)
    watch_calls(session, models, undo)
    return StepHooks(session, models, undo)
