"""Pairing keys that differ by a wrapper's prefix, a subtree or a rename.

A guess is a set of options, tried by pairing again under them. So the flags that we suggest do what we did.
"""

import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from samerun.checkpoints.keys import Entry
from samerun.checkpoints.options import Options
from samerun.checkpoints.pairing import Pairing, pair_up
from samerun.core.checkpoint import Tensor
from samerun.core.errors import UsageError

Parts = tuple[str, ...]
Lookalikes = Callable[[list[Entry], list[Entry]], list[tuple[str, str]]]

_WRAPPERS = ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
_OLD_NAMES = {"gamma": "weight", "beta": "bias"}
_MODEL_NAMES = ("model", "state_dict", "model_state_dict", "module")
_ROUNDS = 4
_VOTERS = 256
_MOST_RULES = 256
_NUMBER = re.compile(r"(?:^|\.)([0-9]+)(?:\.|$)")


def guess(
    a: list[Entry], b: list[Entry], options: Options, pairing: Pairing, lookalikes: Lookalikes
) -> tuple[Options, Pairing]:
    """The options that pair the most tensors, and their pairing. `lookalikes` pairs unmatched tensors by content."""
    for _ in range(_ROUNDS):
        only_a, only_b = _tensors(pairing.only_a), _tensors(pairing.only_b)
        if not only_a or not only_b:
            break
        better = _best(a, b, pairing, _by_name(only_a, only_b, options, _fitting(pairing)))
        if not better:
            better = _best(a, b, pairing, _by_content(lookalikes(only_a, only_b), options))
        if not better:
            break
        options, pairing = better
    return options, pairing


def flags(given: Options, guessed: Options) -> list[str]:
    """The flags that turn one into the other."""
    roots = [("--a-root", given.a_root, guessed.a_root), ("--b-root", given.b_root, guessed.b_root)]
    added = [(flag, new) for flag, old, new in roots if new and new != old]
    added += [("--rename", rule) for rule in guessed.rename[len(given.rename) :]]
    return [shlex.join(flag) for flag in added]


def _best(
    a: list[Entry], b: list[Entry], current: Pairing, trials: Iterator[tuple[Options, int]]
) -> tuple[Options, Pairing] | None:
    """The trial that pairs the most, or the first of equals. Each comes with the number of new pairs that it needs."""
    best, best_score, before = None, None, _fitting(current)
    for trial, needed in trials:
        try:
            pairing = pair_up(a, b, trial)
        except UsageError:  # a key that holds "=" cannot be written as a rule
            continue
        score = (_fitting(pairing), len(pairing.pairs), -pairing.size)
        if score[0] >= before + needed and (best_score is None or score > best_score):
            best, best_score = (trial, pairing), score
    return best


def _count_parts(side: list[Entry]) -> Counter[str]:
    return Counter(".".join(entry.key for entry in side).split("."))


def _by_name(a: list[Entry], b: list[Entry], options: Options, paired: int) -> Iterator[tuple[Options, int]]:
    parts_a, parts_b = _count_parts(a), _count_parts(b)
    wrappers = [f"{part}.=" for part in _WRAPPERS if parts_a[part] != parts_b[part]]
    if wrappers:
        yield _with_rules(options, *wrappers), 1
    old_names = [f"{old}={new}" for old, new in _OLD_NAMES.items() if parts_a[old] != parts_b[old]]
    if old_names:
        yield _with_rules(options, *old_names), 1
    for prefix_a, prefix_b in _likely_prefixes(a, b):
        old, new = _differing(prefix_a, prefix_b)
        if all(part.isdigit() for part in old + new):
            continue
        needed = 2 if paired else 1
        if old and new:
            # Any two layers end alike, so one name in place of another must explain most of a side.
            needed = max(2, (paired + min(len(a), len(b))) // 2 + 1)
        for rule in _rules(prefix_a, prefix_b):
            yield _with_rules(options, rule), needed
        if not options.rename:
            roots = _deeper(options.a_root, prefix_a), _deeper(options.b_root, prefix_b)
            yield replace(options, a_root=roots[0], b_root=roots[1]), needed


def _by_content(pairs: list[tuple[str, str]], options: Options) -> Iterator[tuple[Options, int]]:
    stems = [without_common_ending(tuple(a.split(".")), tuple(b.split("."))) for a, b in pairs]
    short = list(dict.fromkeys(_rule(*_differing(a, b)) for a, b in stems))
    anchored = list(dict.fromkeys(f"^{'.'.join(a)}={'.'.join(b)}" for a, b in stems))
    whole = [f"^{a}={b}" for a, b in pairs]
    for rules in sorted([short, anchored, _between_numbers(pairs), whole], key=len):
        if 0 < len(rules) <= _MOST_RULES:
            yield _with_rules(options, *rules), 1


def _between_numbers(pairs: list[tuple[str, str]]) -> list[str]:
    """A rule for each stretch of a key between its numbers, so that one serves every layer and expert."""
    stretches: dict[tuple[str, str], None] = {}
    for pair in pairs:
        a, b = map(_NUMBER.split, pair)
        if a[1::2] != b[1::2]:
            return []
        stretches.update(dict.fromkeys(zip(a[::2], b[::2], strict=True)))
    if len(dict(stretches.keys())) < len(stretches):
        return []
    longest_first = sorted(stretches, key=lambda stretch: -len(stretch[0]))
    return [f"{old}={new}" for old, new in longest_first if old != new]


def _likely_prefixes(a: list[Entry], b: list[Entry]) -> list[tuple[Parts, Parts]]:
    """The likeliest pairs of prefixes: what precedes the longest common endings of some keys of the smaller side."""
    few, many = (a, b) if len(a) <= len(b) else (b, a)
    voters = [tuple(entry.key.split(".")) for entry in few[:: len(few) // _VOTERS + 1]]
    endings: dict[Parts, list[Parts]] = {}
    for parts in voters:
        endings.update({parts[i:]: [] for i in range(len(parts))})
    for entry in many:
        parts = tuple(entry.key.split("."))
        for i in range(len(parts)):
            prefixes = endings.get(parts[i:])
            if prefixes is not None and len(prefixes) < 8:
                prefixes.append(parts[:i])
    votes: Counter[tuple[Parts, Parts]] = Counter()
    for parts in voters:
        for i in range(len(parts)):
            if endings[parts[i:]]:
                votes.update((parts[:i], other) if few is a else (other, parts[:i]) for other in endings[parts[i:]])
                break
    # A model and its moving average tie.
    return sorted(votes, key=lambda pair: (-votes[pair], not set(pair[0] + pair[1]) <= set(_MODEL_NAMES)))[:3]


def _rules(prefix_a: Parts, prefix_b: Parts) -> list[str]:
    """Ways to turn one prefix into the other, the shortest first."""
    a, b = ".".join(prefix_a), ".".join(prefix_b)
    return [_rule(*_differing(prefix_a, prefix_b)), f"^{a}={b}", f"^{b}={a}"]


def _rule(old: Parts, new: Parts) -> str:
    return f"{'.'.join(old)}={'.'.join(new)}" if old and new else f"{'.'.join(old or new)}.="


def _differing(a: Parts, b: Parts) -> tuple[Parts, Parts]:
    """Both without their common beginning."""
    same = next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
    return a[same:], b[same:]


def without_common_ending(a: Parts, b: Parts) -> tuple[Parts, Parts]:
    """Both without their common ending."""
    reversed_a, reversed_b = _differing(a[::-1], b[::-1])
    return reversed_a[::-1], reversed_b[::-1]


def _with_rules(options: Options, *rules: str) -> Options:
    return replace(options, rename=(*options.rename, *rules))


def _deeper(root: str | None, prefix: Parts) -> str | None:
    return ".".join([root.strip("."), *prefix] if root else prefix) or None


def _tensors(side: list[Entry]) -> list[Entry]:
    return [entry for entry in side if isinstance(entry.item, Tensor)]


def _fitting(pairing: Pairing) -> int:
    items = ((a.item, b.item) for a, b in pairing.pairs)
    return sum(isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape for a, b in items)
