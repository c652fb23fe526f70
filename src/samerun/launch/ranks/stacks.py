"""Tracebacks that begin in the user's code."""

import re
import traceback
from collections.abc import Iterable
from pathlib import Path

OUR_FOLDER = str(Path(__file__).parents[2]) + "/"
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_WAITING = ("torch/distributed/", "torch/nn/parallel/", "torch/autograd/", "torch/_ops.py")


def one_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).strip().splitlines()]
    introduces_next_line = bool(lines) and lines[0].endswith(":")
    text = " ".join(lines[: 2 if introduces_next_line else 1])
    return type(error).__name__ + (f": {text}" if text else "")


def raised_at(error: BaseException) -> list[str]:
    described = traceback.TracebackException.from_exception(error)
    described.stack = _without_ours(described.stack)
    return "".join(described.format()).expandtabs(1).splitlines()


def dumped_at(dump: str) -> list[str]:
    """A stack that `faulthandler` wrote, as an ordinary traceback."""
    frames = [traceback.FrameSummary(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(dump)]
    frames = [frame for frame in frames if frame.name != "exit_with_stack"]
    if not frames:
        return []
    return ["Traceback (most recent call last):", *"".join(_without_ours(reversed(frames)).format()).splitlines()]


def in_collective(dump: str) -> bool:
    innermost = _DUMPED_FRAME.search(dump)
    return innermost is not None and any(place in innermost[1] for place in _WAITING)


def _without_ours(frames: Iterable[traceback.FrameSummary]) -> traceback.StackSummary:
    """The stack from the first frame that is not samerun's, or only the last frame if all are."""
    stack = [frame for frame in frames if not frame.filename.startswith("<")]
    first = next((i for i, frame in enumerate(stack) if not frame.filename.startswith(OUR_FOLDER)), -1)
    return traceback.StackSummary.from_list(stack[first:])
