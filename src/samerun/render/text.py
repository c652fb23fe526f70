"""Text from users' files stays text, and lines up."""

from collections.abc import Iterable, Sequence

from samerun.core import words


def printable(text: str) -> str:
    """Spell out control characters, so that a key cannot move the cursor or forge a line."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def left_out(count: int, noun: str, plural: str | None = None) -> list[str]:
    """The line that says how many items were not shown, if any."""
    return [f"... and {words.count(count, noun, plural)} (--verbose shows all)"] if count > 0 else []


def stacked(blocks: Iterable[list[str]]) -> list[str]:
    """The blocks that are not empty, with a blank line between them."""
    lines: list[str] = []
    for block in filter(None, blocks):
        lines += ["", *block]
    return lines[1:]


def table(rows: Sequence[Sequence[str]], *, right: Sequence[int] = ()) -> list[str]:
    """Pad cells into columns; those whose positions are in `right` align to the right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.rjust(widths[i]) if i in right else cell.ljust(widths[i]) for i, cell in enumerate(row)]
        lines.append("  ".join(padded).rstrip())
    return lines
