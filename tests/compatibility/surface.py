"""The public surface of the importable samerun, as data. Run as a script, it prints that as JSON."""

import importlib
import importlib.resources
import inspect
import json

import click
import pytest

import _samerun_pytest
import samerun
from samerun.cli.main import cli

MODULES = ("samerun", "samerun.torch", "samerun.testing")
# What docs/adding-a-format.md names.
PLUGIN_CALLS = (
    *("File.head", "File.read", "File.slice", "File.damaged", "File.unsupported"),
    *("Folder.take", "Folder.unfinished", "Part", "Part.add_tensor", "Part.add_values"),
)


def command_line():
    """A line for each flag, with each of its choices, and for each argument."""
    context = click.Context(cli)
    commands = {"samerun": cli} | {name: cli.get_command(context, name) for name in cli.list_commands(context)}
    return {name: sorted(_parameters(command)) for name, command in commands.items()}


def _parameters(command):
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"argument {position}" + ("..." if argument.nargs == -1 else "")
    for option in command.params:
        if not isinstance(option, click.Option):
            continue
        for flag in option.opts + option.secondary_opts:
            yield flag if option.is_flag else f"{flag} VALUE"
            if option.multiple:
                yield f"{flag} repeatable"
            for choice in getattr(option.type, "choices", ()):
                yield f"{flag} {choice}"


def signatures():
    """For each public callable, how each parameter may be passed, and its default."""
    callables = {}
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            callables[f"{module.__name__}.{name}"] = getattr(module, name)
    formats = importlib.import_module("samerun.formats")
    for name in PLUGIN_CALLS:
        owner, _, method = name.partition(".")
        callables[f"samerun.formats.{name}"] = getattr(getattr(formats, owner), method or "__init__")
    return {name: list(_ways_to_pass(thing)) for name, thing in callables.items()}


def _ways_to_pass(function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield "*" if parameter.kind is parameter.VAR_POSITIONAL else "**"
            continue
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{parameter.name} at {position}"
        if parameter.default is parameter.empty:
            yield f"{parameter.name} required"
        else:
            yield f"{parameter.name}={parameter.default!r}"


def attributes():
    """The public methods and properties that our own classes define."""
    found = {}
    for name in ("Finding", "Report", "SamerunError"):
        found[name] = sorted(member for member in vars(getattr(samerun, name)) if not member.startswith("_"))
    return found


def pytest_plugin():
    class Parser:
        def getgroup(self, name):
            return self

        def addoption(self, name, *args, **kwargs):
            names.append(name)

        addini = addoption

    names = [name for name, thing in vars(_samerun_pytest).items() if type(thing) is type(pytest.fixture(print))]
    _samerun_pytest.pytest_addoption(Parser())
    return {"fixtures, flags and settings": names}


def json_fields():
    """The path of each field of report.schema.json, and of each value that a field lists, by definition."""
    schema = json.loads(importlib.resources.files("samerun").joinpath("report.schema.json").read_text())
    definitions = {"report": schema, **schema["$defs"]}
    return {name: sorted(set(_fields(definition, ""))) for name, definition in definitions.items()}


def _fields(schema, path):
    if not isinstance(schema, dict):
        return
    for value in schema.get("enum", ()):
        yield f"{path} is {value}"
    for name, field in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(field, f"{path}.{name}")
    yield from _fields(schema.get("items"), f"{path}[]")
    yield from _fields(schema.get("additionalProperties"), f"{path}.*")
    for alternative in schema.get("allOf", []) + schema.get("anyOf", []) + schema.get("oneOf", []):
        yield from _fields(alternative, path)


PARTS = {part.__name__: part for part in (command_line, signatures, attributes, pytest_plugin, json_fields)}

if __name__ == "__main__":
    print(json.dumps({name: part() for name, part in PARTS.items()}, indent=1))
