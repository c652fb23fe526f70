"""The map and its rules, as the report's JSON has them."""

from collections import defaultdict
from typing import Any

from samerun.checkpoints import names
from samerun.core import words
from samerun.matching.conversion import Conversion
from samerun.matching.links import sources_of
from samerun.matching.proof import Proof
from samerun.matching.weights import Weights

Record = dict[str, Any]


def entries(found: Conversion, sources: Weights) -> list[Record]:
    """One for each tensor that B stores. The codes and the scales of a quantized weight each have the weight's."""
    records = []
    for target in found.targets:
        unsourced: Record = {"sources": [], "transform": None, "exact": False, "rel_l2": None, "holds": False}
        record = unsourced
        proof = found.proofs.get(target.key)
        if proof:
            stored: list[str] = []
            for source in proof.link.sources:
                stored += sources[source].stored
            record = {
                "sources": stored,
                "transform": found.transforms[target.key],
                "exact": proof.exact and proof.holds,
                "rel_l2": proof.rel_l2,
                "holds": proof.holds,
            }
            if proof.noise:
                record["allowed_rel_l2"] = proof.noise.allowed_rel_l2
        for key in target.stored:
            records.append({"key": key, **(unsourced if key.endswith(".weight_shape") and target.scheme else record)})
    return records


def rules(found: Conversion) -> list[Record]:
    """Tensors that differ only in their indices, and are treated alike, as one rule."""
    groups: dict[Any, list[Proof]] = defaultdict(list)
    for key, proof in found.proofs.items():
        families = tuple(dict.fromkeys(names.parse(source).family for source in proof.link.sources))
        groups[names.parse(key).family, families, found.transforms[key], proof.holds].append(proof)
    records = []
    for (_, _, transform, holds), proofs in groups.items():
        worst = max(proofs, key=lambda proof: proof.rel_l2)
        record = {
            "keys": list(words.fold(proof.link.key for proof in proofs)),
            "sources": list(words.fold(sources_of(proof.link for proof in proofs))),
            "transform": transform,
            "tensors": len(proofs),
            "rel_l2": worst.rel_l2,
            "holds": holds,
        }
        records.append(record | ({"allowed_rel_l2": worst.noise.allowed_rel_l2} if worst.noise else {}))
    return sorted(records, key=lambda record: words.natural(words.masked(record["keys"][0])))
