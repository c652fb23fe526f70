"""Conventions: what a target format expects of a conversion. Each is a TOML file in this folder, or a user's."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from samerun.matching import roles
from samerun.matching.conventions import file, rules
from samerun.matching.conventions.file import PLACEHOLDER, Convention, Rule, RuleSource, Setting
from samerun.matching.conventions.settings import Disagreement, SettingPairs, shared_settings
from samerun.matching.links import Link
from samerun.matching.sides import Side
from samerun.matching.weights import Weight, Weights

_VOTERS = 512
_DIGITS = re.compile(r"[0-9]+")


@dataclass
class Expectation:
    """What a convention asks of one pair of checkpoints. Keys are those of B."""

    name: str | None = None
    complete: bool = False
    links: dict[str, Link] = field(default_factory=dict)
    misfits: dict[str, str] = field(default_factory=dict)
    """Tensors whose shape their rule cannot give, each with the reason."""
    computed: set[str] = field(default_factory=set)
    """Keys, of either side, that have no counterpart."""
    unruled: set[str] = field(default_factory=set)
    """Tensors that may have any source, though the convention is complete."""
    vocabulary: int | None = None
    settings: dict[str, Setting] = field(default_factory=dict)
    """The settings to compare, with their keys as this A and B have them."""
    agreed: list[str] = field(default_factory=list)
    """The names of the settings that were compared and are equal."""
    disagreements: list[Disagreement] = field(default_factory=list)
    one_sided: list[str] = field(default_factory=list)
    """The keys of the settings that only one side has."""


def expect(a: Side, b: Side, given: Convention | None = None) -> Expectation:
    """What the given convention asks. Without one, what the packaged one asks that names the most tensors."""
    best, most = Expectation(), 0
    weights = sum(not roles.is_optimizer_state(key) for key in b.weights)
    for found in _expectations(a, b, given):
        named = len(found.links) + len(found.misfits)
        names_enough = given is not None or 3 * named > weights
        is_first_given = given is not None and best.name is None
        if (named > most and names_enough) or is_first_given:
            best, most = found, named
    if not best.settings:
        pairs = SettingPairs(shared_settings(a.settings, b.settings), a.settings, b.settings)
        best.agreed, best.disagreements, best.one_sided = pairs.compare(is_reversed=False)
    return best


def _expectations(a: Side, b: Side, given: Convention | None) -> Iterator[Expectation]:
    """Of the given convention, or of each packaged one that applies, in each direction that it has."""
    conventions = [given] if given else file.packaged()
    for convention in conventions:
        if given or _applies(convention, a, b):
            yield _expectation(convention, a, b, is_reversed=False)
        if convention.reversible and (given or _applies(convention, b, a)):
            yield _expectation(convention, b, a, is_reversed=True)


def _applies(convention: Convention, plain: Side, foreign: Side) -> bool:
    if any(foreign.settings.get(key) not in wanted for key, wanted in convention.require_b.items()):
        return False
    return not any(str(plain.settings.get(key)).startswith(tuple(texts)) for key, texts in convention.exclude_a.items())


def _expectation(convention: Convention, plain: Side, foreign: Side, is_reversed: bool) -> Expectation:
    """The rules lead from `plain` to `foreign`. If `is_reversed`, those are B and A."""
    every = list(_expanded(convention))
    settings = {name: own for name, own in convention.settings.items() if not foreign.weights.keys() & own.held_in}
    pairs = SettingPairs(settings, plain.settings, foreign.settings)
    found = Expectation(convention.name, convention.complete, vocabulary=pairs.whole_number("vocabulary"))
    found.agreed, found.disagreements, found.one_sided = pairs.compare(is_reversed=is_reversed)
    found.settings = {name: Setting(own.b, own.a) if is_reversed else own for name, own in settings.items()}
    targets = _unprefixed(foreign.weights, [rule.to for rule in every])
    source_keys = []
    for rule in every:
        source_keys += [source.key for source in rule.each_source()]
    sources = _unprefixed(plain.weights, source_keys)
    found.computed = {targets[key].key for key in convention.computed if key in targets}
    unruled = set(map(_masked, convention.unruled))
    found.unruled = {key for key in foreign.weights if unruled and _masked(key) in unruled}
    if not sources:
        return found
    ruled = set()
    for rule, numbers, target in _matches(every, targets):
        entries = [] if target.key in ruled else rules.stack_entries(rule, numbers, sources)
        weights = [target, *rules.weights_in(entries)]
        if not entries or not all(weight.size for weight in weights):
            continue
        ruled.add(target.key)
        try:
            link = rules.link_for(rule, target, entries, pairs.number)
            if is_reversed:
                for part in link.parts:
                    found.links.setdefault(part.key, rules.inverted(link, part, plain.weights[part.key]))
            else:
                found.links[link.key] = link
        except KeyError:
            continue  # neither side has a setting that the rule needs
        except rules.Misfit as error:
            if convention.complete or not isinstance(error, rules.OtherSize):
                keys = [weight.key for weight in (weights[1:] if is_reversed else weights[:1])]
                found.misfits.update(dict.fromkeys(keys, str(error)))
    return found


def _expanded(convention: Convention) -> Iterator[Rule]:
    """The rules, once for each thing that `*` and `may_stack` stand for."""
    for rule in convention.rules:
        variants = [_with_ending(rule, ending) for ending in ("weight", "bias")] if rule.to.endswith("*") else [rule]
        yield from variants
        stacked = f".{{{convention.may_stack}}}."
        if stacked in rule.to:
            yield from (msgspec.structs.replace(each, to=each.to.replace(stacked, ".")) for each in variants)


def _with_ending(rule: Rule, ending: str) -> Rule:
    def ended(key: str) -> str:
        return key[:-1] + ending if key.endswith("*") else key

    sources: list[str | RuleSource] = [
        msgspec.structs.replace(each, key=ended(each.key)) for each in rule.each_source()
    ]
    return msgspec.structs.replace(rule, to=ended(rule.to), sources=sources)


def _matches(every: list[Rule], targets: Weights) -> Iterator[tuple[Rule, rules.Numbers, Weight]]:
    """Each rule, in order, with each tensor that it names."""
    by_shape: dict[str, list[str]] = defaultdict(list)
    for key in targets:
        by_shape[_masked(key)].append(key)
    for rule in every:
        texts = PLACEHOLDER.split(rule.to)
        if len(texts) == 1:
            if rule.to in targets:
                yield rule, {}, targets[rule.to]
            continue
        keys = by_shape.get(_masked(rule.to))
        if not keys:
            continue
        literals, letters = texts[::2], texts[1::2]
        pattern = re.compile("([0-9]+)".join(map(re.escape, literals)))
        for key in keys:
            if match := pattern.fullmatch(key):
                yield rule, dict(zip(letters, match.groups(), strict=True)), targets[key]


def _unprefixed(weights: Weights, templates: list[str]) -> Weights:
    """The tensors under the prefix below which the templates name the most, by their keys from there. None on a tie."""
    known = set(map(_masked, templates))
    keys = [key for key in weights if not roles.is_optimizer_state(key)] or list(weights)
    votes: Counter[str] = Counter()
    for key in keys[:: len(keys) // _VOTERS + 1]:
        starts = [0, *(dot.end() for dot in re.finditer(r"\.", key))]
        votes.update([key[:start] for start in starts if _masked(key[start:]) in known][:1])
    if not votes:
        return {}
    prefix = max(votes, key=lambda prefix: (votes[prefix], -len(prefix)))
    if sum(2 * count > votes[prefix] for count in votes.values()) > 1:
        return {}  # each may be one rank's shards
    if not prefix:
        return weights
    return {key.removeprefix(prefix): weight for key, weight in weights.items() if key.startswith(prefix)}


def _masked(text: str) -> str:
    return _DIGITS.sub("#", PLACEHOLDER.sub("0", text))
