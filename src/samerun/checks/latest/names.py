"""Which entries of a run's folder may be checkpoints, and which is newer, by their names alone."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from samerun.core.words import natural

_NUMBER = r"([0-9]{1,18})(?![0-9]|\.[0-9])"
# In order of trust. `ba` is Composer's word for a step.
_STEP_WORDS = ("step", "steps|iter|iters|iteration|update|updates|ba", "checkpoint|ckpt|chkpt", "batch")
_STEPS = [re.compile(rf"(?<![a-z])(?:global)?(?:{words})[-_=. ]?{_NUMBER}(k(?![a-z]))?") for words in _STEP_WORDS]
_EPOCH = re.compile(rf"(?<![a-z])(?:epoch|ep)[-_=. ]?{_NUMBER}")
_NO_STEP = re.compile(
    r"(?<![a-z])(?:(?:rank|seed|fold|loss|acc|lr|bs)[-_=]?|v|fp|bf|int)[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?"
    r"|[0-9]+\.[0-9]+(?:e-?[0-9]+)?|[0-9]+[bm](?![a-z])|\.(?:h5|hdf5|bz2|lz4)$"
    r"|(?<=[a-z])[0-9]+[-_.](?:best|final|last|latest)"  # resnet50_best.pt
)
_DATE = re.compile(r"(?<![0-9])20[1-9][0-9]-?(?:0[1-9]|1[0-2])-?(?:0[1-9]|[12][0-9]|3[01])(?![0-9])")
_RANK = re.compile(r"(?<=rank)[-_]?([0-9]{1,9})", re.IGNORECASE)
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]{0,11})+$")
_NO_CHECKPOINT = re.compile(
    r"^\.|tfevents|[0-9]-of-[0-9]|\.(log|out|err|txt|md|jsonl?|csv|ya?ml|toml|py|sh|png|jpe?g|html|wandb|distcp)$"
)
_TEMPORARY = re.compile(r"(?<![a-z])(tmp(?![a-z])|(temp|part|partial|incomplete|unfinished)(\.[a-z]+)*$)")


class Candidate(NamedTuple):
    step: int
    names: list[str]
    """More than one where each rank wrote a file of its own."""

    @property
    def family(self) -> str:
        """The same for the checkpoints of one series."""
        return re.sub(r"[0-9]+", "#", self.names[0])

    @property
    def why_unfinished(self) -> str | None:
        """What the names alone show."""
        if _TEMPORARY.search(self.names[0].lower()):
            return "its name marks it as temporary"
        ranks = {int(match[1]) for name in self.names if (match := _RANK.search(name))}
        # The first need not be rank 0: a node's own disk holds that node's ranks alone.
        absent = next((rank for rank in range(min(ranks, default=0), max(ranks, default=0)) if rank not in ranks), None)
        return None if absent is None else f"the file of rank {absent} is missing"


def newest_first(names: Iterable[str]) -> list[Candidate]:
    groups: dict[str, Candidate] = {}
    for name in sorted(names, key=natural):
        if not _NO_CHECKPOINT.search(name.lower()) and (step := step_of(name)) is not None:
            groups.setdefault(_RANK.sub("", name), Candidate(step, [])).names.append(name)
    # Some trainers count steps from zero in each epoch.
    by_epoch = all(_EPOCH.search(name.lower()) for name in groups)

    def age(candidate: Candidate) -> tuple[int, int, list[str | int]]:
        name = candidate.names[0].lower()
        epoch = _EPOCH.search(name)
        return int(epoch[1]) if epoch and by_epoch else 0, candidate.step, natural(_SUFFIXES.sub("", name))

    return sorted(groups.values(), key=age, reverse=True)


def step_of(name: str) -> int | None:
    name = name.lower()
    for pattern in _STEPS:
        if match := pattern.search(name):
            return int(match[1]) * (1000 if match[2] else 1)
    if match := _EPOCH.search(name):
        return int(match[1])
    name = _NO_STEP.sub("_", name)
    # What follows a date may be the time of day.
    numbers = re.findall(r"[0-9]{1,18}", _DATE.split(name)[0]) or re.findall(r"[0-9]{1,18}", name)
    return int(numbers[-1]) if numbers else None
