"""Seals made by hand."""

import hashlib
import json
import struct


def signed(head, body):
    """A seal with right digests, whatever it says. Written from docs/seal-format.md."""
    if isinstance(head, dict):
        pages = [hashlib.sha256(body[at : at + 65536]).hexdigest() for at in range(0, len(body), 65536)]
        head = json.dumps({"pages": pages} | head).encode()
    return f"samerun-seal 1 sha256:{hashlib.sha256(head).hexdigest()} {len(head)}\n".encode() + head + body


def parts(data, name="blob", labels=b""):
    table = struct.pack("<Q", len(data)) + hashlib.sha256(data).digest()
    entry = {"name": name, "size": len(data), "role": "data", "blocks": 1, "labels": len(labels)}
    return {"exhaustive": True, "files": [entry]}, table + labels
