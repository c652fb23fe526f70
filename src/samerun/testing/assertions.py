"""Checks as assertions. An inconclusive check fails too."""

import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import samerun
from samerun.core.report import Report

__tracebackhide__ = True  # for pytest
__unittest = True

_WIDTH = 110


def assert_same(a: Any, b: Any, **options: Any) -> Report:
    """Each side is a checkpoint's path or URL, or a live state. The options are those of `samerun.diff`.

    A live state's DTensors are gathered, so then call it on every rank.
    """
    return require(samerun.diff(_gathered(a), _gathered(b), **options))


def assert_matches(a: Any, b: Any, **options: Any) -> Report:
    """B is a faithful conversion of A. The sides are as in `assert_same`, and the options those of `samerun.match`."""
    return require(samerun.match(_gathered(a), _gathered(b), **options))


def assert_modules_agree(a: Any, b: Any, /, *inputs: Any, **keywords: Any) -> Report:
    """Two torch modules compute the same, part by part. The arguments are those of `samerun.torch.compare_modules`."""
    from samerun.torch import compare_modules

    return require(compare_modules(a, b, *inputs, **keywords))


def assert_repeats(command: str | Sequence[str | os.PathLike[str]], **options: Any) -> Report:
    """Two runs of the command agree. The options are those of `samerun.repeat`."""
    return require(samerun.repeat(command, **options))


def assert_resumes(command: str | Sequence[str | os.PathLike[str]], **options: Any) -> Report:
    """The command loses nothing when it is killed and restarted. The options are those of `samerun.resume`."""
    return require(samerun.resume(command, **options))


def assert_roundtrip(case: str | os.PathLike[str], **options: Any) -> Report:
    """The case's save and load keep the state. The options are those of `samerun.roundtrip`."""
    return require(samerun.roundtrip(case, **options))


def require(report: Report) -> Report:
    if report:
        return report
    import click

    from samerun.render.terminal import render

    error = AssertionError(click.unstyle(render(report, width=_WIDTH)))
    error.report = report  # type: ignore[attr-defined]
    raise error


def _gathered(thing: Any) -> Any:
    """The same thing, unless it holds DTensors."""
    module = sys.modules.get("torch.distributed.tensor")
    if module is None or isinstance(thing, type):
        return thing
    if isinstance(thing, module.DTensor):
        return thing.detach().full_tensor()
    if callable(getattr(type(thing), "state_dict", None)):
        return _gathered(thing.state_dict())
    if not isinstance(thing, Mapping | list | tuple):
        return thing
    items = dict(thing) if isinstance(thing, Mapping) else dict(enumerate(thing))
    whole = {key: _gathered(item) for key, item in items.items()}
    if all(whole[key] is item for key, item in items.items()):
        return thing
    return whole if isinstance(thing, Mapping) else list(whole.values())
