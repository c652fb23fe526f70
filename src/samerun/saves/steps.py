"""The step in a checkpoint's name. The names beside it tell which of its numbers that is: the one that changes."""

import itertools
import re
from collections.abc import Iterable
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import NamedTuple

from samerun.core.words import masked
from samerun.saves.families import family

_DIGITS = r"[0-9]{1,18}(?![0-9])"
_POWER = r"(?:[kmb]|(?<![0-9]{3})e\+?[0-9]{1,2})(?![a-z0-9])"
_SCALED = rf"{_DIGITS}(?:\.{_DIGITS})?{_POWER}"
_WHOLE = rf"(?<![0-9])(?<![0-9]\.)({_SCALED}|{_DIGITS}(?!\.[0-9]))"
_FRACTIONAL = rf"({_SCALED}|{_DIGITS}(?:\.{_DIGITS})?)"
_NOT_A_SIZE = r"(?![0-9.]+[mb](?![a-z0-9]))"  # ckpt_7b_100
_POWERS = {"k": "e3", "m": "e6", "b": "e9"}

_STEP = "steps?|iters?|iterations?|updates?|ba"  # `ba` is Composer's word
_AFTER = r"(?<![a-z])(?:global|train|total|num)?(?:{})[-_=:. ]?{}"
_EPOCH = re.compile(_AFTER.format("epochs?|ep", _FRACTIONAL))
# In order of trust, each with what it counts.
_WORDS = [
    ("step", re.compile(_AFTER.format("step", _FRACTIONAL))),
    ("step", re.compile(_AFTER.format(_STEP, _FRACTIONAL))),
    ("step", re.compile(rf"{_WHOLE}[-_ ]?(?:steps|iters|iterations|updates)(?![a-z])")),
    ("checkpoint", re.compile(_AFTER.format("checkpoint|ckpt|chkpt", _NOT_A_SIZE + _WHOLE))),
    ("step", re.compile(_AFTER.format("batch", _WHOLE))),
]
_NUMBER = re.compile(_WHOLE)
_METRICS = "loss|acc|wer|cer|psnr|ssim|fid|ppl|bleu|auc|m?iou|dice"
_NO_STEP = re.compile(
    rf"(?<![a-z])(?:(?:rank|seed|fold|lr|bs|{_METRICS})[-_=]?|v|fp|bf|int)[0-9]+(?:\.[0-9]+)?(?:e-?[0-9]+)?"
    r"|[0-9]+(?:\.[0-9]+)?e-[0-9]+|\.(?:h5|hdf5|bz2|lz4)$"
    r"|(?<=[a-z])[0-9]+[-_.](?:best|final|last|latest)"  # resnet50_best.pt
)
_DATE = re.compile(r"(?<![0-9])(20[1-9][0-9])([-_.])(0[1-9]|1[0-2])\2(0[1-9]|[12][0-9]|3[01])(?![0-9])")
_FRACTION_OR_TIME = re.compile(r"[0-9]+\.[0-9]+|[0-9]{8}(?:[-_t:.]?[0-9]{2}){0,3}")
_HASH = re.compile(r"(?<![a-z0-9])(?=[a-f]*[0-9])[0-9a-f]{6,}(?![a-z0-9])")
_MINOR = re.compile(r"[-_]([0-9]{1,7})(?![0-9a-z]|\.[0-9])")
_GROUPS = re.compile(r"(?<![0-9])[1-9][0-9]{0,2}(?:[_,][0-9]{3}(?![0-9]|\.[0-9]))+")
_NOT_GROUPS = re.compile(r"(?<![0-9])(?:[0-9]{4,}_[0-9]{3}|[0-9]{1,3}_[0-9]{4,7})(?![0-9])")
_ENDS_IN_STEP = re.compile(rf"(?<![a-z])(?:global)?(?:{_STEP})[-_=:. ]?$")
_ENDS_IN_OTHER_WORD = re.compile(r"(?:[a-z]|epoch.)$")


class _Candidate(NamedTuple):
    """A number in a name that may be its step."""

    unit: str
    match: re.Match[str]


class Step(NamedTuple):
    number: Decimal
    unit: str
    """What the name says that it counts: "step", "epoch", "checkpoint", or "" for a bare number."""
    series: str
    """The name in lower case, with `#` for this number and its epoch, and without metrics, seeds and versions."""
    epoch: Decimal | None
    is_doubtful: bool
    """The number may be part of a model's name, as in `resnet50.pth`."""
    is_counter: bool
    """The number differs among names that start alike, and cannot be a model's size."""
    other_numbers: tuple[Decimal, ...]
    """The name's other bare numbers, which may be the true step."""
    minor: int | None = None
    """The number right after it, as in fairseq's `checkpoint_2_1000.pt`."""

    def surely_follows(self, other: "Step") -> bool:
        """Whether the two numbers count the same thing, as far as names can show."""
        if self.unit or other.unit:
            return bool(self.unit) and other.unit in (self.unit, "")
        pairs = itertools.zip_longest(self.other_numbers, other.other_numbers, fillvalue=Decimal())
        return other.is_doubtful or (self.is_counter and all(ours >= theirs for ours, theirs in pairs))


def step_by_pattern(name: str, pattern: str) -> Step | None:
    """The step of a name that matches a glob in which `{step}` stands for the number."""
    before, _, after = pattern.partition("{step}")
    for match in re.finditer(r"[0-9]{1,18}", name):
        if fnmatchcase(name[: match.start()], before) and fnmatchcase(name[match.end() :], after):
            series = masked(name.lower())
            return Step(Decimal(match[0]), "step", series, None, is_doubtful=False, is_counter=True, other_numbers=())
    return None


def steps_of(names: Iterable[str]) -> dict[str, Step]:
    """The step of each entry of one folder. Names that have none are left out."""
    plain = _ungrouped({name: _DATE.sub(r"\1\3\4", name.lower()) for name in names})
    by_name = {name: _candidates(text) for name, text in plain.items()}
    values_at: dict[str, set[Decimal]] = {}
    for candidates in by_name.values():
        for _, match in candidates:
            values_at.setdefault(_place(match), set()).add(_value(match))
    steps = {}
    for name, candidates in by_name.items():
        changing = [each for each in candidates if len(values_at[_place(each.match)]) > 1]
        likely = changing or _likeliest(candidates)
        if not likely:
            continue
        unit, match = likely[0]
        is_size = not unit and _is_a_size(match, values_at[_place(match)])
        minor = _MINOR.match(match.string, match.end(1))
        epoch = _EPOCH.search(plain[name])
        steps[name] = Step(
            number=_value(match),
            unit=unit,
            series=_series(match, "$" if is_size else "#"),  # `llama-7b` is not of one series with `llama-500`.
            epoch=_value(epoch) if epoch else None,
            is_doubtful=not unit and not changing and _follows_a_letter(match),
            is_counter=bool(changing) and not is_size,
            other_numbers=_other_numbers(match, candidates),
            minor=int(minor[1]) if minor else None,
        )
    return steps


def _series(step: re.Match[str], mark: str) -> str:
    """Every number after the step is masked too. Whole numbers before it name the run, as in `stage2_step100`."""
    before = _NO_STEP.sub("", step.string[: step.start(1)])
    before = _EPOCH.sub("epoch#", before)
    before = _FRACTION_OR_TIME.sub("#", before)
    after = _NO_STEP.sub("", step.string[step.end(1) :])
    return before + mark + family(_HASH.sub("#", after))


def _ungrouped(names: dict[str, str]) -> dict[str, str]:
    """`step_1_000` is one number. `run_1_500` may be two, unless `run_1_000` lies beside it and no `run_1_1500`."""
    padded: set[str] = set()
    paired: set[str] = set()
    for name in names.values():
        padded.update(_place(match, 0) for match in _GROUPS.finditer(name) if "_0" in match[0])
        paired.update(_place(match, 0) for match in _NOT_GROUPS.finditer(name))

    def joined(match: re.Match[str]) -> str:
        before = _place(match, 0)
        is_likely = _ENDS_IN_STEP.search(before) or (before in padded and not _ENDS_IN_OTHER_WORD.search(before))
        return re.sub("[_,]" if is_likely and before not in paired else ",", "", match[0])

    return {name: _GROUPS.sub(joined, text) for name, text in names.items()}


def _candidates(name: str) -> list[_Candidate]:
    """The numbers that may be the step: those that a word marks as one, or else epochs, or else bare numbers."""
    worded = []
    for unit, pattern in _WORDS:
        worded += [_Candidate(unit, match) for match in pattern.finditer(name)]
    if worded:
        return worded
    epochs = [_Candidate("epoch", match) for match in _EPOCH.finditer(name)]
    return epochs or [_Candidate("", match) for match in _NUMBER.finditer(_NO_STEP.sub("_", name))]


def _likeliest(candidates: list[_Candidate]) -> list[_Candidate]:
    """Orders the candidates of a name that has no neighbours: the last bare number first, and never a size (`7b`)."""
    if candidates and candidates[0].unit:
        return candidates
    counts = [candidate for candidate in reversed(candidates) if not _may_be_a_size(candidate.match)]
    return sorted(counts, key=lambda candidate: _follows_a_letter(candidate.match))


def _other_numbers(chosen: re.Match[str], candidates: list[_Candidate]) -> tuple[Decimal, ...]:
    """The other numbers of a name, but for those within a word, and a date and all that follows it."""
    numbers = []
    for _, match in candidates:
        if len(match[1]) >= len("20240101"):
            break
        if match is not chosen and not _follows_a_letter(match):
            numbers.append(_value(match))
    return tuple(numbers)


def _is_a_size(match: re.Match[str], neighbours: set[Decimal]) -> bool:
    """`7b` beside `500` is a model's size. `1m` beside `900k` is a count."""
    value = _value(match)
    return _may_be_a_size(match) and not any(value / 100 <= other <= value * 100 for other in neighbours - {value})


def _may_be_a_size(match: re.Match[str]) -> bool:
    return match[1].endswith(("m", "b"))


def _follows_a_letter(match: re.Match[str]) -> bool:
    return _place(match)[-1:].isalpha()


def _place(match: re.Match[str], group: int = 1) -> str:
    """The text before a number, with other numbers masked. It is the same for that number in a neighbouring name."""
    return masked(match.string[: match.start(group)])


def _value(match: re.Match[str]) -> Decimal:
    text = match[1]
    return Decimal(text[:-1] + _POWERS.get(text[-1], text[-1]))
