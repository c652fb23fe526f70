"""The part of the probe that watches PyTorch."""

from typing import Any

from ..torch_version import refusal
from ..updates import Updates


def install(torch: Any, updates: Updates) -> None:
    if reason := refusal(torch.__version__):
        updates.journal.once("error", text=reason)
        return
    from .hooks import connect
    from .recorder import TorchRecorder

    connect(TorchRecorder(updates))
