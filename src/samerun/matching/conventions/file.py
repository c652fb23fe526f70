"""The form of a convention or map file, and reading one. docs/match.md describes it."""

import functools
import math
import re
import tomllib
from importlib import resources
from typing import Annotated, Literal

import msgspec

from samerun.core.errors import UnsupportedError
from samerun.matching import orders
from samerun.matching.conventions.limits import LARGEST_FILE_BYTES, limit_passed
from samerun.storage.text import decode_unicode

VERSION = 1
PLACEHOLDER = re.compile(r"\{([a-z])\}")
_MOST_PLACEHOLDERS = 4
_LINES = Annotated[str, msgspec.Meta(pattern=r"\A(rows|columns|[1-9][0-9]{0,11}x[1-9][0-9]{0,11})\Z")]
_KEY = Annotated[str, msgspec.Meta(max_length=4096)]


class Transform(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """What happens to one tensor of A."""

    read: _LINES = "rows"
    take: str | None = None
    along: str | None = None
    scale: float = 1.0
    add: float = 0.0
    via: Literal["bfloat16", "float16", "float32"] | None = None

    def __post_init__(self) -> None:
        if not (self.scale and math.isfinite(self.scale) and math.isfinite(self.add)):
            raise ValueError("`scale` and `add` must be finite, and `scale` not 0")


class RuleSource(Transform):
    key: _KEY
    at: str | None = None


class Rule(Transform):
    """How one tensor of B is made. The rule's own transform applies to those of its sources that are bare keys."""

    to: _KEY
    sources: _KEY | list[_KEY | RuleSource] = msgspec.field(name="from")
    write: _LINES = "rows"
    groups: int | str = 1
    vocabulary: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        keys = [self.to, *(source.key for source in self.each_source())]
        if len(set(PLACEHOLDER.findall(" ".join(keys)))) > _MOST_PLACEHOLDERS:
            raise ValueError(f"a rule may have {_MOST_PLACEHOLDERS} placeholders at most")
        if re.search(r"\}[0-9]*\{[a-z]\}", self.to) or len(PLACEHOLDER.findall(self.to)) > _MOST_PLACEHOLDERS:
            raise ValueError("the placeholders of `to` must stand apart, and be few")

    def each_source(self) -> list[RuleSource]:
        steps = {name: getattr(self, name) for name in Transform.__struct_fields__}
        listed = [self.sources] if isinstance(self.sources, str) else self.sources
        return [RuleSource(key=source, **steps) if isinstance(source, str) else source for source in listed]


class Setting(msgspec.Struct, forbid_unknown_fields=True):
    """A config value that both sides must agree on: how its key ends on each."""

    a: list[str] = []
    b: list[str] = []
    b_when: str | None = None
    """B's value counts only if this other one is true."""
    otherwise: float | str | None = None
    """What B's loader takes where the value is missing: a number, or the name of another setting."""
    neutral: float | None = None
    """What it means, on either side, that a config lacks the value."""
    held_in: list[str] = []
    """Tensors of B that take the value's place. If B has one, the setting is not compared."""


class Convention(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    version: int
    name: str = ""
    include: str | None = None
    """A packaged file whose rules come after these, and whose settings hold unless they are given again."""
    complete: bool = False
    """Every tensor of B must be named."""
    unruled: list[str] = []
    """Keys of B that need no rule all the same, with any numbers in them."""
    reversible: bool = False
    may_stack: str | None = None
    """A placeholder that B's keys may lack, in which case its tensors are stacked over it."""
    require_b: dict[str, list[str]] = {}
    exclude_a: dict[str, list[str]] = {}
    """The convention does not apply where one of these values of A starts with one of these texts."""
    computed: list[str] = []
    """Keys of B that have no source."""
    settings: dict[str, Setting] = {}
    rules: list[Rule] = []


def parse(data: bytes, file: str) -> Convention:
    """Raises UnsupportedError for anything but a sound file of a version that we know."""
    if len(data) > LARGEST_FILE_BYTES:
        raise UnsupportedError(f"a map file may have {LARGEST_FILE_BYTES >> 20} MiB at most", file=file)
    try:
        text = decode_unicode(data)
        limit = limit_passed(text)
        if limit:
            raise ValueError(f"it is past the limit of {limit}")
        table = tomllib.loads(text)
        if table.get("version") != VERSION:
            raise ValueError(f"its version is {str(table.get('version'))[:20]}, and this samerun reads {VERSION}")
        convention = _with_included(msgspec.convert(table, Convention))
        _require_known_names(convention)
    except (ValueError, OverflowError, RecursionError, msgspec.ValidationError) as error:
        raise UnsupportedError(f"is no map file that we can read: {error}", file=file) from None
    return convention


def _with_included(convention: Convention) -> Convention:
    if convention.include is None:
        return convention
    if convention.include not in _packaged_names():
        raise ValueError(f"it includes {convention.include[:40]!r}, which is none of {', '.join(_packaged_names())}")
    shared = _packaged(convention.include)
    return msgspec.structs.replace(
        convention,
        rules=convention.rules + shared.rules,
        settings=shared.settings | convention.settings,
        computed=convention.computed + shared.computed,
    )


def _require_known_names(convention: Convention) -> None:
    for rule in convention.rules:
        needed = [str(rule.groups)]
        for source in rule.each_source():
            for order in filter(None, (source.take, source.at, source.along)):
                needed += orders.arguments(order)
        for name in needed:
            if not re.fullmatch("[0-9]{1,9}", name) and name not in convention.settings:
                raise ValueError(f"a rule needs {name[:40]!r}, which is no number and no setting")


def packaged() -> list[Convention]:
    """The conventions that come with samerun. A file with no name is only there to be included."""
    return [convention for convention in map(_packaged, _packaged_names()) if convention.name]


@functools.cache
def _packaged_names() -> list[str]:
    files = resources.files(__package__).iterdir()
    return sorted(file.name.removesuffix(".toml") for file in files if file.name.endswith(".toml"))


@functools.cache
def _packaged(name: str) -> Convention:
    return parse(resources.files(__package__).joinpath(f"{name}.toml").read_bytes(), name)
