"""The JSON and YAML files that lie beside tensors."""

import json
import re
from typing import Any

from samerun.core.errors import DamageError
from samerun.formats.base import limits
from samerun.formats.base.files import File, parse_json
from samerun.formats.base.nodes import Global, Object, Spelled
from samerun.formats.base.part import Part
from samerun.formats.base.tree import describe_tree

# Half a million keys would drown a report, and take longer than the tensors.
_VOCABULARIES = ("tokenizer.json", "vocab.json")
_LARGEST_ENTERED = {"json": 16 << 20, "yaml": 256 << 10}
_FROM_A_FRAMEWORK = re.compile(r"(\w+_)?config\.(json|yaml)|trainer_state\.json|metadata")


def kind_of(name: str) -> str | None:
    """The kind of text file, or None, by the suffix: text has no magic number."""
    return {"json": "json", "yaml": "yaml", "yml": "yaml"}.get(name.rpartition(".")[2].lower())


def cannot_be_empty(name: str) -> bool:
    """True if an empty file of this name was cut by a kill. No JSON is empty, though some YAML is."""
    kind = kind_of(name)
    return kind == "json" or (kind == "yaml" and _FROM_A_FRAMEWORK.fullmatch(name) is not None)


def describe(file: File, name: str, kind: str) -> Part:
    """A file that does not parse is damaged if a framework wrote it, or shows it. Else it is one value: its text."""
    if file.size > limits.HEADER_BYTES:
        raise file.foreign(f"a {kind.upper()} file of over 100 MB")
    part = Part(kind)
    with file.parsing(f"the {kind.upper()}"):
        text = file.text()
        root: Any = text.replace("\r\n", "\n").strip()
        if "\0" in text:
            raise ValueError("it holds zero bytes")
        if name in _VOCABULARIES or len(text) > _LARGEST_ENTERED[kind]:
            if kind == "json" and not root.endswith(("}", "]")):
                raise _cut_short(file)
        else:
            try:
                root = _json(file, text) if kind == "json" else load_yaml(text)
            except ValueError:
                if _FROM_A_FRAMEWORK.fullmatch(name):
                    raise
        describe_tree(part, root, file.name)
    return part


def _json(file: File, text: str) -> Any:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        if _starts_second_document(text, error.pos):
            raise file.foreign("JSON lines, as in a log") from None
        if error.pos >= len(text.rstrip()) or (error.pos > 0 and not text.rstrip().endswith(("}", "]"))):
            raise _cut_short(file) from None
        raise


def _starts_second_document(text: str, position: int) -> bool:
    """True if a new line opens an object or a list at this position, and all before it is whole JSON."""
    if not position or not text.startswith(("\n{", "\n["), position - 1):
        return False
    try:
        parse_json(text[:position])
    except json.JSONDecodeError:
        return False
    return True


def _cut_short(file: File) -> DamageError:
    return file.damaged("the file is cut short: its JSON ends early", kind="truncated")


def load_yaml(text: str) -> Any:
    """Tags are kept as data. The C parser is not used, since deep nesting overflows its stack."""
    import yaml

    class TagKeepingLoader(yaml.SafeLoader):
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

    TagKeepingLoader.add_multi_constructor("", tagged)
    TagKeepingLoader.add_constructor("tag:yaml.org,2002:int", integer)
    for name in ("timestamp", "set"):
        TagKeepingLoader.add_constructor(
            f"tag:yaml.org,2002:{name}", lambda loader, node: tagged(loader, node.tag, node)
        )
    escaped = text.encode("utf-8", "surrogateescape").decode(errors="backslashreplace")
    try:
        documents = list(yaml.load_all(escaped, TagKeepingLoader))
    except yaml.YAMLError as error:
        raise ValueError(error) from None
    return documents[0] if len(documents) == 1 else documents
