"""The published schema, and a closed copy of it that refuses any field which it does not describe."""

import functools
import json
from importlib.resources import files

from jsonschema import Draft202012Validator

SCHEMA = json.loads(files("samerun").joinpath("report.schema.json").read_text())
_CHECKS = {rule["then"]["$ref"].rpartition("/")[2] for rule in SCHEMA["allOf"]}


def validate(report):
    """`report` is what --json prints."""
    _validator().validate(report)


@functools.cache
def _validator():
    schema = json.loads(json.dumps(SCHEMA))
    for name, definition in schema["$defs"].items():
        # A check's own fields lie beside the common ones, so those two are closed together.
        for part in definition["properties"].values() if name in _CHECKS else [definition]:
            _close(part)
    return Draft202012Validator(schema | {"unevaluatedProperties": False})


def _close(schema):
    if "properties" in schema:
        schema["additionalProperties"] = False
    for inner in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        _close(inner)
