"""A key that differs between two runs' last checkpoints, and what its name suggests that it is."""

import re
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from samerun.core.report import Finding
from samerun.saves.families import family


def _any_word(choices: str) -> str:
    return rf"(?<![a-z])({choices})s?(?![a-z])"


_CLOCKS = _any_word(
    "time(?!_?step)|timestamp|ts|clock|date|elapsed|duration|runtime|wall|walltime|second|sec|speed|throughput|flo"
    "|memory|pid|host|hostname|path|dir|uuid|(run|job)_?id|resume|resumed|restart|restarted|preempt(ed|ion)?|requeue"
    "|start|started|attempt|session|launch|history|log(?!_)|last_log|log_(step|iter|buffer|line|file|count)"
)
_RANDOM = _any_word("rng|random|generator|gen|prng|seed|torch|cuda|numpy|np|python|py")
# As NumPy and Python give their state: numbered parts, under the library's name.
_GLOBAL_STREAM = _any_word("numpy|np|python|py") + r"(_state)?(\.\d+)+$"
# What a job merely reports, and what would show in its steps if it mattered.
_REPORTED = _any_word("loss|losse|metric|acc|accuracy|loop|callback|loader|dataloader|sampler") + r"|[./]_"
# What decides when to stop and which model to keep, and so shows in no step of a short run.
_DECIDING = "best|" + _any_word("lowest|highest|min|patience|wait|bad")
_ARGUMENTS = _any_word("arg|argv|argument|config|cfg|conf|flag|option|setting|hparam|hyper_parameter")
_BY_RESULTS = "best|patience|bad|wait|stop|improv|skip|overflow|scale|cooldown|correct|clip"
OPTIMIZER = re.compile(_any_word("opt|optim|optimizer|momentum|velocity|exp_avg|adam"), re.IGNORECASE)
_CAUSES = (
    ("hyperparameters", f"sched|{_any_word('lr')}|param_groups|last_epoch"),
    ("scaler", "scaler|growth_tracker"),
    ("optimizer", OPTIMIZER.pattern),
    ("rng", _any_word("rng|random|prng")),
    ("buffers", "running_|num_batches"),
)
# In a name such as `step5-loss0.31-seed1.pt`, these say nothing of what the file holds.
_LABEL = re.compile(r"(loss|acc|accuracy|metric|lr|seed)[=_-]*\d", re.IGNORECASE)
_STATUS = _any_word("status|progress|summary|stat|result|report|heartbeat")

ALONE = "only one run has it"
Kind = Literal["tensor", "count", "number", "text"]


class Entry(NamedTuple):
    """A tensor or value that differs."""

    file: str
    key: str
    kind: Kind
    text: str

    @property
    def name(self) -> tuple[str, str]:
        return family(self.file), self.key

    @property
    def cause(self) -> str:
        named = (cause for cause, pattern in _CAUSES if self._mentions(pattern))
        return next(named, "weights" if self.kind == "tensor" else "unknown")

    @property
    def is_clock(self) -> bool:
        """Whether it may tell of the process, and not of the training."""
        pattern = "history" if self.kind == "tensor" else _CLOCKS
        return re.search(pattern, self.key, re.IGNORECASE) is not None or self.key.endswith("_at")

    @property
    def is_beyond_rounding(self) -> bool:
        return (self.kind == "count" or self.text == ALONE) and not self._mentions(_BY_RESULTS)

    @property
    def is_incidental(self) -> bool:
        """Whether it may differ between two straight runs of a job that repeats."""
        return self.kind == "text" or self.cause == "rng" or self._mentions(_GLOBAL_STREAM)

    @property
    def is_status(self) -> bool:
        """Whether its file may be meant for people, and not for the restart."""
        return self.file.endswith(".json") and re.search(_STATUS, self.file, re.IGNORECASE) is not None

    @property
    def is_argument(self) -> bool:
        """Whether it may be a copy of the command line."""
        return self.kind != "tensor" and self._mentions(_ARGUMENTS)

    @property
    def shows_in_steps(self) -> bool:
        """Whether it can be left to the comparison of steps, which knows if it has an effect."""
        if self.kind == "text" or self._mentions(_RANDOM):
            return True
        return not re.search(_DECIDING, self.key) and self._mentions(
            _any_word("loader|dataloader|sampler|losses") if self.kind == "tensor" else _REPORTED
        )

    def _mentions(self, pattern: str) -> bool:
        stem = _LABEL.sub("", PurePosixPath(self.file).stem)
        return re.search(pattern, f"{stem}/{self.key}", re.IGNORECASE) is not None


def describe(entries: list[Entry]) -> str:
    rest = f", and {len(entries) - 1:,} more" if len(entries) > 1 else ""
    return f"`{entries[0].key}` in {entries[0].file} ({entries[0].text}){rest}"


def lost_state(cause: str, entries: list[Entry], fix: str) -> Finding:
    message = f"The restart's last checkpoint differs from the straight run's: {describe(entries)}."
    return Finding(cause=cause, message=message, keys=[entry.key for entry in entries], file=entries[0].file, fix=fix)
