"""How many ranks, and how they are arranged."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from samerun.core.errors import UsageError
from samerun.core.globs import as_tuple

_MOST_RANKS = 64
_DIMENSION = re.compile(r"\s*(dp|tp)\s*=\s*([1-9][0-9]{0,5})\s*")


class ParallelLayout(NamedTuple):
    dp: int = 1
    tp: int = 1

    @property
    def world(self) -> int:
        return self.dp * self.tp

    def __str__(self) -> str:
        return ",".join(f"{name}={size}" for name, size in self._asdict().items() if size > 1) or "dp=1"


DEFAULT = (
    ParallelLayout(),
    ParallelLayout(dp=2),
    ParallelLayout(dp=3),
    ParallelLayout(tp=2),
    ParallelLayout(dp=2, tp=2),
)


def parse_layouts(texts: str | Iterable[str] | None) -> list[ParallelLayout]:
    return list(dict.fromkeys(map(_parse, as_tuple(texts)))) or list(DEFAULT)


def _parse(text: str) -> ParallelLayout:
    matches = [_DIMENSION.fullmatch(part) for part in str(text).split(",")]
    sizes = {match[1]: int(match[2]) for match in matches if match}
    if len(sizes) < len(matches):
        raise UsageError(f"{text!r} is not a layout", fix="Write one as dp=3, tp=2 or dp=2,tp=2.")
    layout = ParallelLayout(**sizes)
    if layout.world > _MOST_RANKS:
        raise UsageError(f"{layout} needs {layout.world:,} processes on this machine, and the limit is {_MOST_RANKS}")
    return layout
