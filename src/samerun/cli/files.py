"""The kinds of report file, and writing them.

Each kind has an option and a module in `render`, both of its name. The module's `render(report, *, verbose)` returns
the text, with SIGNATURE in its first 200 bytes.
"""

import importlib
import os
from typing import NamedTuple

from samerun.core.errors import SamerunError, UsageError
from samerun.core.report import Report
from samerun.render.parts import SIGNATURE


class FileKind(NamedTuple):
    suffixes: tuple[str, ...]
    help: str


KINDS = {
    "junit": FileKind((".xml",), "Also write the report as JUnit XML."),
    "markdown": FileKind((".md", ".markdown"), "Also write it as Markdown, for a job summary or a comment."),
    "html": FileKind((".html", ".htm"), "Also write it as one offline page, with pictures."),
}
STDOUT = "-"


def prepare(paths: dict[str, str], *, stdout_taken: bool) -> None:
    """Refuse what cannot be written now, rather than after an hour of checking."""
    targets = [os.path.realpath(path) for path in paths.values()]
    if stdout_taken:
        targets.append(os.path.realpath(STDOUT))
    if len(set(targets)) < len(targets):
        raise UsageError("two kinds of report cannot go to the same place")
    for kind, path in paths.items():
        if path != STDOUT:
            try:
                _prepare(kind, path)
            except OSError as error:
                raise SamerunError(f"cannot be written: {error.strerror}", file=path) from None


def render(report: Report, kind: str, name: str, verbose: bool) -> bytes:
    naming = {"name": name} if kind == "junit" else {}
    text: str = importlib.import_module(f"samerun.render.{kind}").render(report, verbose=verbose, **naming)
    return text.encode(errors="backslashreplace")


def write(report: Report, kind: str, path: str, verbose: bool) -> None:
    from samerun import storage

    data = render(report, kind, os.path.splitext(storage.name_of(path))[0], verbose)
    if storage.is_url(path):
        storage.write(path, data)
    elif _is_stream(path):
        try:
            with open(path, "ab") as stream:
                stream.write(b"\n" + data if kind == "markdown" else data)
        except OSError as error:
            raise SamerunError(f"cannot be written: {error.strerror}", file=path) from None
    else:
        storage.write(os.path.realpath(path) if os.path.islink(path) else path, data)


def _prepare(kind: str, path: str) -> None:
    from samerun import storage

    suffixes = KINDS[kind].suffixes
    named_so = storage.name_of(path).lower().endswith(suffixes)
    if storage.is_url(path):
        if not named_so:
            raise UsageError(f"a URL for --{kind} must end in {suffixes[0]}", file=storage.display(path))
        return
    if os.path.isdir(path) or not os.path.basename(path):
        raise UsageError(f"--{kind} takes the name of a file, such as report{suffixes[0]}", file=path)
    if _is_stream(path):
        return
    # In `baseline --html run1.log run2.log`, a forgotten name must not cost a log.
    if os.path.exists(path) and not named_so:
        with open(path, "rb") as file:
            start = file.read(200)
        if start and SIGNATURE.encode() not in start:
            fix = f"Give --{kind} a name that ends in {suffixes[0]}."
            raise UsageError("is not a report, and will not be overwritten", file=path, fix=fix)
    folder = os.path.dirname(os.path.realpath(path))
    os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise SamerunError("cannot be written: Permission denied", file=path)


def _is_stream(path: str) -> bool:
    """True for what is appended to, never replaced: a pipe, a device, or the job summary."""
    if path == os.environ.get("GITHUB_STEP_SUMMARY") or path.startswith(("/dev/std", "/dev/fd/", "/proc/self/fd/")):
        return True
    return os.path.exists(path) and not os.path.isfile(path)
