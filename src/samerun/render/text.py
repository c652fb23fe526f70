"""Text from users' files stays text, and lines up."""

from collections.abc import Sequence

from samerun.core import words


def printable(text: str) -> str:
    """Spell out control characters, so that a key cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def left_out(count: int, noun: str, plural: str | None = None) -> list[str]:
    """The line that owns up to a cut, if there was one."""
    return [f"... and {words.count(count, noun, plural)} (--verbose shows all)"] if count > 0 else []


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """Pad cells into columns; those whose positions are in `right` align to the right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(c.rjust(widths[i]) if i in right else c.ljust(widths[i]) for i, c in enumerate(row)).rstrip()
        for row in cells
    ]
