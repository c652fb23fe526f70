"""Pairing the modules of two implementations through their weights, with `match`'s engine."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from samerun.core.checkpoint import Checkpoint, Tensor
from samerun.core.dtypes import DTYPES
from samerun.core.pieces import Piece
from samerun.matching import Link, find_map
from samerun.probe.modules.partners import COPY, GUESS, PART, SAME, ModulePair, answer_path
from samerun.probe.modules.paths import ancestors, owner
from samerun.probe.modules.recording import Record, Recording, StoredTensor, Writer, assembled
from samerun.probe.modules.values import HostTensor
from samerun.storage import open_store
from samerun.storage.atomic import write_atomically


def answer(a: Recording, b: Recording, index: int, folder: str, budget: float) -> None:
    """Write how B's model of this number pairs with A's, and A's weights and gradients as B would hold them."""
    model_a, model_b = _model(a, index), _model(b, index)
    found = find_map(_weights(a, model_a), _weights(b, model_b))
    constant = {key for key in model_b["shapes"] if _is_constant(b, key)}
    links = _trusted(found.links, constant)
    copies = _copies(model_a, model_b, links)
    sources = {key: link.sources for key, link in links.items()} | {key: [source] for key, source in copies.items()}
    sources |= {key: sources[first] for key, first in model_b["tied"].items() if first in sources}
    translated = {key: link for key, link in links.items() if key not in copies}
    rearranged = {key for key, link in translated.items() if not _keeps_order(link)}
    used = set().union(*sources.values())
    unpaired = [key for key in _trained(model_b) if key not in sources]
    result = {
        "index": index,
        "paired": len(sources.keys() & set(_trained(model_b)) - constant),
        "modules": _module_pairs(model_a, model_b, sources, rearranged, a.called_modules()),
        "copies": copies,
        "translation": _translate(a, model_a, translated, os.path.join(folder, f"model-{index}"), budget),
        "sources": sources,
        "only_a": [key for key in _trained(model_a) if key not in used and not _is_constant(a, key)],
        "only_b": [key for key in unpaired if key not in constant],
        "constant": [key for key in unpaired if key in constant],
    }
    write_atomically(Path(answer_path(folder, index)), json.dumps(result).encode())


def _model(side: Recording, index: int) -> Record:
    return next(model for model in side.records("model") if model["index"] == index)


def _copies(a: Record, b: Record, links: dict[str, Link]) -> dict[str, str]:
    """A's name for each weight that B holds in the same layout."""
    copies = {key: link.sources[0] for key, link in links.items() if _is_copy(link, a["shapes"])}
    for key, shape in b["shapes"].items():
        first_name = _first_name(b, key)
        # A weight whose values differ is still the same weight, if it has the same name and shape.
        if first_name not in links and a["shapes"].get(first_name) == shape:
            copies[key] = first_name
        elif first_name in copies:
            copies[key] = copies[first_name]
    return copies


def _trained(model: Record) -> list[str]:
    left_out = {*model["buffers"], *model["tied"]}
    return [key for key in model["shapes"] if key not in left_out]


def _first_shards(side: Recording, key: str) -> list[StoredTensor]:
    """Of a weight as it was first recorded. Empty if the recording stopped before."""
    steps = [step for (what, step), tensors in side.ranks[0].tensors.items() if what == "weights" and key in tensors]
    return side.shards("weights", min(steps), key) if steps else []


def _make_up(shards: list[StoredTensor], shape: list[int]) -> bool:
    """True if they are of a tensor of this shape, and have all of its elements."""
    is_fitting = all(shard.whole == tuple(shape) for shard in shards)
    return bool(shards) and is_fitting and sum(math.prod(shard.shape) for shard in shards) == math.prod(shape)


def _weights(side: Recording, model: Record) -> Checkpoint:
    """As they were when the model was first called. A tied weight is there once."""
    tensors = []
    for key, shape in model["shapes"].items():
        shards = _first_shards(side, key)
        if _make_up(shards, shape) and key not in model["tied"]:
            pieces = [Piece(s.start, s.shape, os.path.basename(s.file), s.offset, s.nbytes) for s in shards]
            tensors.append(Tensor((key,), DTYPES[shards[0].dtype], tuple(shape), pieces))
    return Checkpoint(location=side.folder, format="recording", source=open_store(side.folder), tensors=tensors)


def _is_constant(side: Recording, key: str) -> bool:
    shards = [shard.raw() for shard in _first_shards(side, key)]
    return all((shard == shards[0].flat[0]).all() for shard in shards)


def _trusted(links: dict[str, Link], constant: set[str]) -> dict[str, Link]:
    """The links, but for those of `constant` weights whose module's other weights do not bear them out."""
    trusted = {key: link for key, link in links.items() if key not in constant}
    owners: dict[str, set[str]] = defaultdict(set)
    for key, link in trusted.items():
        owners[owner(key)].update(map(owner, link.sources))
    for key in constant & links.keys():
        if set(map(owner, links[key].sources)) == owners.get(owner(key)):
            trusted[key] = links[key]
    return trusted


def _keeps_order(link: Link) -> bool:
    """True if it is one weight, at most transposed, so that the two modules give their outputs in one order."""
    if len(link.parts) != 1:
        return False
    [part] = link.parts
    return part.along is None and all(np.array_equal(lines, range(link.lines)) for lines in (part.picks, part.places))


def _is_copy(link: Link, shapes: dict[str, list[int]]) -> bool:
    part = link.parts[0]
    is_unmoved = _keeps_order(link) and part.cut == link.cut and list(link.shape) == shapes[part.key]
    return is_unmoved and not part.arithmetic.is_affine


def _module_pairs(
    a: Record, b: Record, sources: dict[str, list[str]], rearranged: set[str], called_in_a: set[str]
) -> dict[str, ModulePair]:
    """For each module of B that holds paired weights. `sources` has A's weights for each of B's."""
    names_in_a = _names_by_first(a)
    users = _users(b, sources)
    paired_in_a = {key: [_first_name(a, key)] for key in a["shapes"] if _first_name(a, key) in users}
    held_in_a, held_in_b = _held(paired_in_a), _held(sources)
    holders_in_a = defaultdict(list)
    for path, held in held_in_a.items():
        holders_in_a[held].append(path)
    root_a, root_b = next(iter(a["modules"])), next(iter(b["modules"]))
    parents = {owner(path) for path in b["modules"] if path != root_b}
    own_weights = defaultdict(list)
    for key in b["shapes"]:
        if key in sources and owner(key) not in parents:
            own_weights[owner(key)].append(key)

    pairs = {}
    for path, held in held_in_b.items():
        own = own_weights[path]
        if own:
            partners: list[str] = []
            for source in sorted(held):
                partners += map(owner, names_in_a[source])
            is_whole = len(set(map(owner, held))) == 1 and all(len(users[source]) == 1 for source in held)
            is_copy = is_whole and rearranged.isdisjoint(own) and _size(b, own) == _size(a, held)
            pairs[path] = ModulePair(list(dict.fromkeys(partners)), COPY if is_copy else PART)
        elif holders_in_a[held]:
            pairs[path] = _pair_of_containers(path, holders_in_a[held])
    # A trainer's module may only hold the model, and never be called itself.
    whole_in_a = [root_a, *holders_in_a[held_in_a.get(root_a, frozenset())]]
    root_a = next((path for path in whole_in_a if path in called_in_a), root_a)
    return pairs | {root_b: ModulePair([root_a], SAME)}


def _pair_of_containers(path: str, holders: list[str]) -> ModulePair:
    """Of A's modules with the same weights, only a namesake or a layer of a stack is sure to have the same bounds."""
    sure = [holder for holder in holders if holder == path or (_is_numbered(holder) and _is_numbered(path))]
    return ModulePair(sure[:1], SAME) if sure else ModulePair(holders, GUESS)


def _first_name(model: Record, key: str) -> str:
    """The same for all names of a tied weight."""
    return str(model["tied"].get(key, key))


def _names_by_first(model: Record) -> dict[str, list[str]]:
    names = defaultdict(list)
    for key in model["shapes"]:
        names[_first_name(model, key)].append(key)
    return names


def _users(b: Record, sources: dict[str, list[str]]) -> dict[str, set[str]]:
    """For each paired weight of A, those of B that are made from it."""
    users = defaultdict(set)
    for key, own in sources.items():
        for source in own:
            users[source].add(_first_name(b, key))
    return users


def _held(sources: dict[str, list[str]]) -> dict[str, frozenset[str]]:
    """For each module, which of A's weights lie in it or below, given those for each of its model's keys."""
    held: dict[str, set[str]] = defaultdict(set)
    for key, own in sources.items():
        for module in ancestors(key):
            held[module].update(own)
    return {module: frozenset(weights) for module, weights in held.items()}


def _size(model: Record, keys: Iterable[str]) -> int:
    return sum(math.prod(model["shapes"][key]) for key in keys)


def _is_numbered(path: str) -> bool:
    return path[-1:].isdigit() and path.rstrip("0123456789")[-1:] in ("", ".", "_")


def _translate(a: Recording, model: Record, links: dict[str, Link], folder: str, budget: float) -> str | None:
    """A recording of A's weights, gradients and optimizer state under B's names and in B's layout."""
    if not links:
        return None
    writer = Writer(folder, budget)
    try:
        writer.write("process", rank=0, world=1)
        for (what, step), held in list(a.ranks[0].tensors.items()):
            suffixes = {"/" + name.rpartition("/")[2] for name in held} if what == "state" else {""}
            tensors = {}
            for key, link in links.items():
                for suffix in suffixes:
                    shards = {source: a.shards(what, step, source + suffix) for source in link.sources}
                    if all(_make_up(own, model["shapes"][source]) for source, own in shards.items()):
                        tensors[key + suffix] = writer.store(_translated(link, shards, is_weight=what == "weights"))
            writer.write("tensors", what=what, step=step, tensors=tensors)
    finally:
        writer.close()
    return folder


def _translated(link: Link, shards: dict[str, list[StoredTensor]], *, is_weight: bool) -> HostTensor:
    """`shards` has those of each of the link's sources. A gradient or a moment is only moved, and not scaled."""
    arrays = {}
    for source, own in shards.items():
        whole = own[0].whole
        arrays[source] = assembled(own, (0,) * len(whole), whole)
    return HostTensor(link.apply(arrays, arithmetic=is_weight), own[0].dtype)
