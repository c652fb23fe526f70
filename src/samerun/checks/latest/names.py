"""Which entries of a run's folder may be checkpoints, and which is newer, by their names alone."""

import itertools
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import NamedTuple

from samerun.checks.latest.steps import Step, steps_of
from samerun.core.words import masked, natural

_RANK = re.compile(r"[-_.]?rank[-_]?([0-9]{1,9})", re.IGNORECASE)
_PART = re.compile(r"(?<![a-z])(?:(model|weights)|opt(?:im(?:izer)?)?|(?:lr_)?sched(?:uler)?|scaler|rng|ema)(?![a-z])")
_FILLER = re.compile(r"(?<![a-z])(?:checkpoint|ckpt|chkpt)(?![a-z])|(?<![0-9])0\.9+[0-9]?(?![0-9])")
_SUFFIXES = re.compile(r"(\.[a-z][a-z0-9]{0,11})+$")
_NO_CHECKPOINT = re.compile(
    r"^\.|tfevents|[0-9]-of-[0-9]|\.(log|out|err|txt|md|jsonl?|csv|ya?ml|toml|py|sh|png|jpe?g|html|wandb|distcp)$"
)
_TEMPORARY = re.compile(r"(?<![a-z])(tmp(?![a-z])|(temp|part|partial|incomplete|unfinished)(\.[a-z]+)*$)")


class Candidate(NamedTuple):
    step: Step
    names: list[str]
    """More than one where each rank, or each of model and optimizer, has a file of its own. The model is first."""
    lacks_model: bool = False
    """It is only an optimizer's file or the like, in a folder where others of its kind have a model."""

    @property
    def models(self) -> list[str]:
        """The names that a trainer may be given."""
        return [name for name in self.names if not _is_beside_the_model(name)] or self.names

    @property
    def number(self) -> int:
        return int(self.step.number)

    @property
    def family(self) -> str:
        """The same for checkpoints that are named alike."""
        return masked(_whole(self.names[0]))

    @property
    def why_unfinished(self) -> str | None:
        """What the names alone show."""
        if any(_TEMPORARY.search(name.lower()) for name in self.names):
            return "its name marks it as temporary"
        if self.lacks_model:
            return "the model's file of this step is missing"
        ranks = {int(match[1]) for name in self.names if (match := _RANK.search(name))}
        # The first need not be rank 0: a node's own disk holds that node's ranks alone.
        absent = next((rank for rank in range(min(ranks, default=0), max(ranks, default=0)) if rank not in ranks), None)
        return None if absent is None else f"the file of rank {absent} is missing"


def may_be_checkpoint(name: str) -> bool:
    return not _NO_CHECKPOINT.search(name.lower())


def newest_first(names: Iterable[str]) -> list[Candidate]:
    steps = steps_of(filter(may_be_checkpoint, names))
    groups: dict[str, Candidate] = {}
    models: dict[str, Candidate] = {}
    for name in sorted((name for name in steps if not _is_beside_the_model(name)), key=natural):
        (group := groups.setdefault(_whole(name), Candidate(steps[name], []))).names.append(name)
        models.setdefault(_bare(name), group)
    kinds = set(map(masked, models))
    for name in sorted(filter(_is_beside_the_model, steps), key=natural):
        alone = Candidate(steps[name], [], lacks_model=masked(_bare(name)) in kinds)
        (models.get(_bare(name)) or groups.setdefault(_whole(name), alone)).names.append(name)
    by_epoch = _is_by_epoch([step for step in steps.values() if not step.is_doubtful])

    def age(candidate: Candidate) -> tuple[bool, Decimal, Decimal, bool, list[str | int]]:
        step, stem = candidate.step, _SUFFIXES.sub("", candidate.names[0].lower())
        epoch = (by_epoch and step.epoch) or Decimal()
        return not step.is_doubtful, epoch, step.number, not _is_beside_the_model(stem), natural(stem)

    return sorted(groups.values(), key=age, reverse=True)


def _is_by_epoch(steps: list[Step]) -> bool:
    """Some trainers count steps from zero in each epoch."""
    pairs = sorted((step.epoch, step.number) for step in steps if step.epoch is not None and step.unit != "epoch")
    return all(step.epoch is not None for step in steps) or any(a[1] > b[1] for a, b in itertools.pairwise(pairs))


def _whole(name: str) -> str:
    """The same for all the files of one checkpoint."""
    rest, parts = _PART.subn("", _RANK.sub("", name))
    return "part:" + _SUFFIXES.sub("", rest).strip("-_.") if parts and not _TEMPORARY.search(name.lower()) else rest


def _bare(name: str) -> str:
    """The same for `ckpt_9.pt`, `optim_9.pt` and `ema_0.999_9.pt`."""
    if _TEMPORARY.search(name := name.lower()):
        return name
    rest = _FILLER.sub("", _PART.sub("", _SUFFIXES.sub("", _RANK.sub("", name))))
    return "_".join(re.findall(r"[^-_.]+", rest))


def _is_beside_the_model(name: str) -> bool:
    return any(not match[1] for match in _PART.finditer(name.lower()))
