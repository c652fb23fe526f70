"""Writing the links that were found as a map file."""

import json
import re
from collections import defaultdict
from typing import Any

from samerun.checkpoints import names
from samerun.core.errors import UnsupportedError
from samerun.matching import orders
from samerun.matching.conventions import Expectation, rules
from samerun.matching.conventions.file import PLACEHOLDER, VERSION
from samerun.matching.conventions.limits import LARGEST_FILE_BYTES, limit_passed
from samerun.matching.lines import Cut
from samerun.matching.links import Link, LinkPart
from samerun.matching.weights import Weight, Weights

HEADER = "# For `samerun match A B --map FILE`. Each rule makes a tensor of B from tensors of A."
_LETTERS = "ijkl"
_Table = dict[str, Any]


def map_file(
    links: list[Link], unruled: set[str], sources: Weights, targets: Weights, expected: Expectation, *, complete: bool
) -> bytes:
    """A rule for each family whose members are all treated alike, and else one for each tensor.

    The `unruled` keys of B are only listed.
    The settings of the convention that applied are kept, so that the map holds a later conversion to them too.
    """
    families: dict[tuple[str, ...], list[Link]] = defaultdict(list)
    for link in links:
        if link.key not in unruled:
            families[names.parse(link.key).family].append(link)
    lines: list[str] = []
    for members in families.values():
        general = {_inline(_rule(link, sources, targets, general=True) or {}) for link in members}
        if len(general) == 1 and general != {_inline({})}:
            lines += general
        else:
            lines += [_inline(_rule(link, sources, targets, general=False)) for link in members]
    text = [HEADER, f"version = {VERSION}", f"complete = {_inline(complete)}"]
    if expected.computed:
        text.append(f"computed = {_inline(sorted(expected.computed))}")
    if unruled:
        patterns = sorted({re.sub("[0-9]+", "{i}", key) for key in unruled})
        text.append(f"unruled = {_inline(patterns)}")
    text += ["rules = [", *(f"  {line}," for line in lines), "]"]
    if expected.settings:
        text += ["", "[settings]"]
        for name, setting in expected.settings.items():
            fields = {field: getattr(setting, field) for field in setting.__struct_fields__}
            text.append(f"{_bare(name)} = {_inline({field: value for field, value in fields.items() if value})}")
    data = "\n".join([*text, ""]).encode(errors="backslashreplace")
    limit = f"{LARGEST_FILE_BYTES >> 20} MiB" if len(data) > LARGEST_FILE_BYTES else limit_passed(data.decode())
    if limit:
        raise UnsupportedError(f"this map would be past the limit of {limit}")
    return data


def _rule(link: Link, sources: Weights, targets: Weights, *, general: bool) -> _Table | None:
    """If `general`, with placeholders for the indices, or None where that would not give these keys back."""
    keys = [link.key, *(part.key for part in link.parts)]
    if any(PLACEHOLDER.search(key) or key.endswith("*") for key in keys):
        raise UnsupportedError(f"a map file cannot name the key {link.key}, or one of its sources")
    templates, per_entry = keys, len(link.parts)
    if general:
        found = _templates(link, sources)
        if found is None:
            return None
        templates, per_entry = found
    rule: _Table = {"to": templates[0]}
    entry = link.parts[:per_entry]
    steps = [_steps(part, sources[part.key]) for part in link.parts]
    groups = _groups(link, per_entry)
    if groups is None:
        if per_entry < len(link.parts):
            return None
        steps = [{**own, "at": orders.spell(part.places, 0)} for own, part in zip(steps, entry, strict=True)]
    if steps != steps[:per_entry] * (len(steps) // per_entry):
        return None
    if groups is not None and all(own == steps[0] for own in steps):
        rule |= {"from": templates[1] if per_entry == 1 else templates[1 : per_entry + 1], **steps[0]}
    else:
        rule["from"] = [{"key": key, **own} for key, own in zip(templates[1 : per_entry + 1], steps, strict=False)]
    write = _cut_name(link.cut, targets[link.key])
    if write != "rows":
        rule["write"] = write
    if groups and groups > 1:
        rule["groups"] = groups
    if link.any_padding:
        rule["vocabulary"] = True
    return rule


def _templates(link: Link, sources: Weights) -> tuple[list[str], int] | None:
    """The keys with placeholders, and how many sources there are to each entry of a stack."""
    own = names.parse(link.key)
    parsed = [own, *(names.parse(part.key) for part in link.parts)]
    shared = len(own.indices)
    keys = [link.key, *(part.key for part in link.parts)]
    for name, key in zip(parsed, keys, strict=True):
        if name.indices[:shared] != own.indices or name.spelled(name.indices) != key or len(name.indices) > shared + 1:
            return None
    if shared >= len(_LETTERS):
        return None
    templates = [name.spelled(tuple(f"{{{letter}}}" for letter in _LETTERS[: len(name.indices)])) for name in parsed]
    per_entry = len(set(templates[1:]))
    counted = [name.indices[shared:] for name in parsed[1:]]
    is_stack = counted == [(position // per_entry,) for position in range(len(counted))]
    are_entries_alike = templates[1:] == templates[1 : per_entry + 1] * (len(link.parts) // per_entry)
    if not are_entries_alike or (any(counted) and not is_stack):
        return None
    if any(counted) and parsed[1].spelled((*own.indices, len(counted) // per_entry)) in sources:
        return None  # a rule would stack that one too
    return templates, per_entry


def _groups(link: Link, per_entry: int) -> int | None:
    """The number of groups in which the parts take turns, or None if they are placed in another way."""
    if not link.any_padding and link.filled < link.lines:
        return None
    groups, start = len(orders.runs(link.parts[0].places)), 0
    for first in range(0, len(link.parts), per_entry):
        entry = link.parts[first : first + per_entry]
        counts = [len(part.places) for part in entry]
        if any(count % groups for count in counts):
            return None
        if not all(map(orders.are_equal, orders.grouped(counts, groups, start), (part.places for part in entry))):
            return None
        start += sum(counts)
    return groups


def _steps(part: LinkPart, source: Weight) -> _Table:
    count = source.size // part.cut.length
    steps = {
        "read": _cut_name(part.cut, source),
        "take": None if orders.are_equal(part.picks, range(count)) else orders.spell(part.picks, count),
        "along": None if part.along is None else orders.spell(part.along, part.cut.length),
        "scale": part.arithmetic.scale,
        "add": part.arithmetic.offset,
        "via": part.arithmetic.via and part.arithmetic.via.name,
    }
    defaults = {"read": "rows", "scale": 1, "add": 0}
    return {name: value for name, value in steps.items() if value != defaults.get(name)}


def _cut_name(cut: Cut, weight: Weight) -> str:
    named = [name for name, own in rules.named_cuts(weight.shape).items() if own == cut]
    return named[0] if named else f"{cut.length}x{cut.stride}"


def _inline(value: Any) -> str:
    """TOML on one line. Its strings and numbers are JSON's."""
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{name} = {_inline(item)}" for name, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_inline, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _bare(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else _inline(name)
