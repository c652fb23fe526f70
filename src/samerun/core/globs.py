"""Choosing keys by pattern."""

import fnmatch
import re
from collections.abc import Callable, Iterable

Patterns = str | Iterable[str]


def as_tuple(patterns: Patterns | None) -> tuple[str, ...]:
    """A repeatable option takes one string or several."""
    return (patterns,) if isinstance(patterns, str) else tuple(patterns or ())


def matcher(patterns: Patterns) -> Callable[[str], bool]:
    """A pattern matches a key, or one of its parents: `optimizer` takes in `optimizer.state.0.step`."""
    globs = []
    for pattern in as_tuple(patterns):
        globs += [pattern, f"{pattern}.*"]
    # Brackets are also taken literally, since keys can hold them.
    globs += [glob.replace("[", "[[]") for glob in globs if "[" in glob]
    expression = re.compile("|".join(map(fnmatch.translate, globs)) or "(?!)")
    return lambda key: expression.match(key) is not None
