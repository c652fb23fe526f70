"""How large a map file may be. `tomllib` has no limits, and takes quadratic memory for a key of many parts."""

import re

LARGEST_FILE_BYTES = 16 << 20
_MOST_ENTRIES = 200_000
_MOST_ITEMS = 1_000_000
_MOST_KEY_PARTS = 8

# Each may lack its end, so that one that does is not scanned again from every quote in it.
_STRING_OR_COMMENT = re.compile(
    r'''
    """ (?: [^"\\] | \\. | "(?!"") )*+ "{0,5}
    | '{3} (?: [^'] | '(?!'{2}) )*+ '{0,5}
    | " (?: [^"\\\n] | \\. )*+ "?
    | ' [^'\n]*+ '?
    | \# [^\n]*+
    ''',
    re.VERBOSE | re.DOTALL,
)
_LONG_KEY = re.compile(rf"(?:\.[^.,=\n]*+){{{_MOST_KEY_PARTS}}}")


def limit_passed(text: str) -> str | None:
    """The limit that this TOML is past, in words. None if it is within all."""
    # Commas within strings count too: they part the terms of an order.
    if text.count(",") > _MOST_ITEMS:
        return f"{_MOST_ITEMS:,} items in lists and orders"
    syntax = _STRING_OR_COMMENT.sub("", text)
    if _LONG_KEY.search(syntax):
        return f"{_MOST_KEY_PARTS} parts in a dotted key"
    if sum(map(syntax.count, "=[.")) > _MOST_ENTRIES:
        return f"{_MOST_ENTRIES:,} keys, lists and tables"
    return None
