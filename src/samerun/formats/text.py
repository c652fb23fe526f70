"""The JSON and YAML files that lie beside tensors."""

import json
from typing import Any

from samerun.formats.base import limits
from samerun.formats.base.files import File
from samerun.formats.base.nodes import Global, Object, Spelled
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree

# Half a million keys would drown a report, and take longer than the tensors.
_VOCABULARIES = ("tokenizer.json", "vocab.json")
_LARGEST_ENTERED = {"json": 16 << 20, "yaml": 1 << 20}


def kind_of(name: str) -> str | None:
    """Text has no magic number, so these two are told by suffix."""
    return {"json": "json", "yaml": "yaml", "yml": "yaml"}.get(name.rpartition(".")[2].lower())


def describe(file: File, name: str, kind: str) -> Part:
    if file.size > limits.HEADER_BYTES:
        raise file.foreign(f"a {kind.upper()} file of over 100 MB")
    part = Part(kind)
    with file.parsing(f"the {kind.upper()}"):
        text = decoded(file.read())
        if name in _VOCABULARIES or len(text) > _LARGEST_ENTERED[kind]:
            if kind == "json" and not text.rstrip().endswith(("}", "]")):
                raise ValueError("it ends early")
            root = text.replace("\r\n", "\n").strip()
        else:
            root = _json(file, text) if kind == "json" else load_yaml(text)
        describe_tree(part, root, file.name)
    return part


def decoded(data: bytes) -> str:
    """UTF-8, or what a byte order mark says. Bytes of another encoding are kept apart, each as a lone surrogate."""
    encoding = json.detect_encoding(data)
    return data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "strict")


def _json(file: File, text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text[error.pos] in "{[":
            raise file.foreign("JSON lines, as in a log") from None
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise file.damaged("the file is cut short: its JSON ends early", kind="truncated") from None
        raise


def load_yaml(text: str) -> Any:
    """Tags are kept as data. The C parser is not used, since deep nesting overflows its stack."""
    import yaml

    class Loader(yaml.SafeLoader):
        def flatten_mapping(self, node: Any) -> None:
            super().flatten_mapping(node)
            # Each merge of two aliases doubles the list of pairs. Of those with one key node, the last wins.
            node.value = list({id(key): (key, value) for key, value in node.value}.values())

    def tagged(loader: Any, tag: str, node: Any) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return Spelled(f"{tag} {node.value!r}")
        if isinstance(node, yaml.MappingNode):
            return Object(Global(tag), state=loader.construct_mapping(node))
        items = loader.construct_sequence(node)
        return items if tag.endswith("python/tuple") else Object(Global(tag), items=items)

    def integer(loader: Any, node: Any) -> Any:
        return loader.construct_yaml_int(node) if len(node.value) < 500 else tagged(loader, node.tag, node)

    Loader.add_multi_constructor("", tagged)  # type: ignore[no-untyped-call]
    Loader.add_constructor("tag:yaml.org,2002:int", integer)
    for name in ("timestamp", "set"):
        Loader.add_constructor(f"tag:yaml.org,2002:{name}", lambda loader, node: tagged(loader, node.tag, node))
    try:
        documents = list(
            yaml.load_all(text.encode("utf-8", "surrogateescape").decode(errors="backslashreplace"), Loader)
        )
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    return documents[0] if len(documents) == 1 else documents
