"""What the user asked for, checked."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from samerun.core.errors import UsageError

AFTER_SAVE, DURING_SAVE, SIGTERM = KILLS = ("after-save", "during-save", "sigterm")


@dataclass(frozen=True, kw_only=True)
class Request:
    command: list[str]
    restart: list[str]
    glob: str | None
    after: tuple[int, ...]
    kill: str
    kills: int
    grace: float
    steps: int | None
    exact: bool
    confirm: bool
    jobs: int
    ignored: Callable[[str], bool]

    def __post_init__(self) -> None:
        if self.kill not in KILLS:
            raise UsageError(f"--kill must be one of {', '.join(KILLS)}, not {self.kill}")
        limits = [("kills", self.kills, 1), ("jobs", self.jobs, 1), ("steps", self.steps, 1), ("grace", self.grace, 0)]
        for name, value, least in limits + [("after", step, 0) for step in self.after]:
            if value is not None and not value >= least:
                raise UsageError(f"--{name} must be {least} or more, not {value}")
        if self.kills > 1 and self.kill == DURING_SAVE:
            raise UsageError("--kills cannot be combined with --kill during-save")
        if any("{checkpoint}" in argument for argument in self.command):
            fix = "Put it in --restart-args, as in: --restart-args '--resume {checkpoint}'"
            raise UsageError("the first run has no {checkpoint} yet", fix=fix)

    def restart_command(self, out: str, checkpoint: str | None) -> list[str]:
        """Without a checkpoint to name, a job is simply started again."""
        if checkpoint is None and any("{checkpoint}" in argument for argument in self.restart):
            return self.command
        return [argument.replace("{checkpoint}", os.path.join(out, checkpoint or "")) for argument in self.restart]
