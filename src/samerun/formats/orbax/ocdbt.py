"""Where each value of an OCDBT database lies.

TensorStore decodes the B-tree's nodes. We read their bytes and hand them over, so that remote storage, retries and the
refusal of paths outside the checkpoint are the same as for every other format.
"""

from typing import Any
from urllib.parse import unquote

from samerun.core.checkpoint import Guard
from samerun.core.errors import DamageError, missing_extra
from samerun.formats.base.blobs import Blob, Wrapping
from samerun.formats.base.files import File, Folder
from samerun.formats.base.part import Part, natural_number

_MANIFEST = "manifest.ocdbt"


def read_tree(part: Part, folder: Folder, files: dict[str, File]) -> dict[str, Blob]:
    """The newest version's keys. The part gets a guard for each node, and a flaw for each value that is not whole."""
    if _MANIFEST not in files:
        raise folder.unfinished(f"{_MANIFEST}, which joins the processes' data, is missing")
    manifest = decode(files[_MANIFEST], "manifest")
    if "versions" not in manifest:
        raise folder.unsupported("an OCDBT database with numbered manifests")
    root = manifest["versions"][-1]["root"].get("location")
    blobs: dict[str, Blob] = {}
    pending, seen, faults = [(b"", root, "")] if root else [], {root}, {}
    while pending:
        prefix, location, base = pending.pop()
        base, node = _located(folder, files, location, base)
        part.guards.append(Guard("ocdbt", *node.span))
        for entry in decode(node, "btreenode")["entries"]:
            if "location" in entry:
                if entry["location"] in seen:
                    raise node.damaged("the B-tree has a cycle")
                seen.add(entry["location"])
                pending.append((prefix + entry["subtree_common_prefix"], entry["location"], base))
                continue
            key = (prefix + entry["key"]).decode("utf-8", "surrogateescape")
            if "inline_value" in entry:
                blobs[key] = Blob(node, Wrapping(held=entry["inline_value"]))
                continue
            try:
                blobs[key] = Blob(_located(folder, files, entry["indirect_value"], base)[1])
            except DamageError as flaw:
                faults[flaw.file] = flaw
    part.flaws += faults.values()
    return blobs


def decode(file: File, kind: str) -> Any:
    """A manifest or a node. TensorStore checks its CRC-32C."""
    try:
        import tensorstore
    except ImportError:
        raise missing_extra("orbax", "Reading an Orbax checkpoint in OCDBT storage") from None
    memory = tensorstore.KvStore.open("memory://").result()
    memory[_MANIFEST] = file.read()
    node = None if kind == "manifest" else f"{kind}::{_MANIFEST}:0:{file.size}"
    try:
        return tensorstore.ocdbt.dump(memory, node).result()
    except ValueError as error:
        reason = str(error).partition(" [")[0].rpartition(": ")[2]
        raise file.damaged(f"an OCDBT {kind} is damaged ({reason})", 0, file.size) from None


def _located(folder: Folder, files: dict[str, File], location: str, base: str) -> tuple[str, File]:
    """The base path for what the node refers to, and its bytes."""
    _, own_base, relative, offset, length = location.split(":")
    base += unquote(own_base)
    name = base + unquote(relative)
    folder.find(name)  # Refuses a path that leads outside.
    if name not in files:
        raise folder.missing(name)
    return base, files[name].slice(natural_number(int(offset)), natural_number(int(length)))
