"""A project's defaults, from `[tool.samerun]` in the nearest pyproject.toml that has the table."""

import os
from collections.abc import Iterable
from typing import Any

import click

from samerun.core.errors import UsageError

# A file that happens to lie in the current folder must not send work to a cluster, or replace a seal or a baseline.
_COMMAND_LINE_ONLY = ("dask", "force", "output", "no-config")
_META = "samerun.config"


def option() -> click.Option:
    """Eager, so that its callback sets the defaults before any other option looks for one."""
    text = "Ignore [tool.samerun] in pyproject.toml."
    return click.Option(["--no-config"], is_flag=True, is_eager=True, expose_value=False, callback=_load, help=text)


def applied(ctx: click.Context) -> dict[str, Any] | None:
    """The file, and those of its settings that the command line did not override."""
    if _META not in ctx.meta:
        return None
    file, settings = ctx.meta[_META]
    options = _options(ctx.command)
    used = {
        key: value
        for key, value in settings.items()
        if ctx.get_parameter_source(options[key].name or "") is click.core.ParameterSource.DEFAULT_MAP
    }
    return {"file": file, "settings": used} if used else None


def _load(ctx: click.Context, param: click.Parameter, ignored: bool) -> None:
    if ignored or ctx.resilient_parsing or ctx.parent is None:
        return
    found = _find()
    if found is None:
        return
    file, table = found
    try:
        settings = _settings(table, ctx)
    except UsageError as error:
        raise UsageError(error.reason, file=file, fix=error.fix) from None
    ctx.meta[_META] = file, settings
    options = _options(ctx.command)
    ctx.default_map = {options[key].name: _as_typed(value, options[key]) for key, value in settings.items()}


def _find() -> tuple[str, Any] | None:
    """The nearest file with our table, and that table. It looks upward, as far as the root of the repository."""
    try:
        folder = os.getcwd()
    except OSError:
        return None
    while True:
        file = os.path.join(folder, "pyproject.toml")
        table = _read(file) if os.path.isfile(file) else None
        if table is not None:
            return file, table
        if os.path.exists(os.path.join(folder, ".git")) or folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


def _read(file: str) -> Any:
    try:
        with open(file, "rb") as opened:
            data = opened.read()
    except OSError as error:
        raise UsageError(
            f"cannot be read: {error.strerror}", file=file, fix="Pass --no-config to do without."
        ) from None
    # A file that never names us is none of our business, even if it is broken. The zeros are UTF-16's.
    if b"samerun" not in data.replace(b"\0", b"").lower():
        return None
    import tomllib

    from samerun.storage.text import decode_unicode

    try:
        document = tomllib.loads(decode_unicode(data))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"is not valid TOML: {error}", file=file, fix="Mend it, or pass --no-config.") from None
    for outer, tools in document.items():
        if outer.lower() not in ("tool", "tools") or not isinstance(tools, dict):
            continue
        for inner in tools:
            if inner.lower() == "samerun" and (outer, inner) != ("tool", "samerun"):
                raise UsageError(f"[{outer}.{inner}] should be [tool.samerun]", file=file)
    tools = document.get("tool")
    return tools.get("samerun") if isinstance(tools, dict) else None


def _settings(table: Any, ctx: click.Context) -> dict[str, Any]:
    """What the table sets for this command. All of it is checked, so that a slip shows on the first day."""
    if not isinstance(table, dict):
        raise UsageError("tool.samerun must be a table")
    group = ctx.find_root().command
    assert isinstance(group, click.Group)
    names = group.list_commands(ctx)

    def options_of(name: str) -> dict[str, click.Option]:
        command = group.get_command(ctx, name)
        return _options(command) if command else {}

    own: dict[str, Any] = {}
    shared = {}
    for name, value in table.items():
        if isinstance(value, dict):
            if name not in names:
                raise _unknown(name, "[tool.samerun]", "command", names)
            checked = _checked(value, options_of(name), f"[tool.samerun.{name}]", ctx)
            own = checked if name == ctx.info_name else own
        else:
            shared[name] = value
    if not shared:
        return own
    mine = _options(ctx.command)
    of_any_command: dict[str, click.Option] = {}
    for name in names:
        of_any_command |= options_of(name)
    checked = _checked(shared, of_any_command | mine, "[tool.samerun]", ctx)
    return {key: value for key, value in checked.items() if key in mine} | own


def _checked(table: dict[str, Any], options: dict[str, click.Option], where: str, ctx: click.Context) -> dict[str, Any]:
    settings = {}
    for spelling, value in table.items():
        key = spelling.replace("_", "-")
        if key in _COMMAND_LINE_ONLY:
            raise UsageError(f"{key} cannot be set in {where}", fix=f"Pass --{key} on the command line.")
        if key not in options:
            raise _unknown(spelling, where, "option", options)
        if key in settings:
            raise UsageError(f"{where} sets {key} twice")
        try:
            options[key].type_cast_value(ctx, _as_typed(value, options[key]))
        except click.BadParameter as error:
            raise UsageError(f"{spelling} in {where}: {error.message}") from None
        settings[key] = value
    return settings


def _as_typed(value: Any, option: click.Option) -> Any:
    """The value as the command line would give it. click alone would take `true` for 1.0, and cut 2.5 to 2."""
    if option.is_flag:
        if not isinstance(value, bool):
            raise click.BadParameter(f"{value!r} is not true or false.")
        return value
    if option.multiple:
        return [_word(item, option) for item in (value if isinstance(value, list) else [value])]
    return _word(value, option)


def _word(value: Any, option: click.Option) -> Any:
    if option.nargs != 1 and isinstance(value, list):
        return [str(item) for item in value]
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise click.BadParameter(f"{value!r} is not a string or a number.")
    return str(value)


def _options(command: click.Command) -> dict[str, click.Option]:
    """The command's options, by the long flag less its dashes."""
    options = {}
    for param in command.params:
        if isinstance(param, click.Option):
            options.update({flag[2:]: param for flag in param.opts if flag.startswith("--")})
    return options


def _unknown(name: str, where: str, noun: str, known: Iterable[str]) -> UsageError:
    import difflib

    known = sorted(set(known).difference(_COMMAND_LINE_ONLY))
    close = difflib.get_close_matches(name.lower(), known, 1)
    fix = f"Did you mean {close[0]}?" if close else f"The {noun}s are: {', '.join(known)}."
    return UsageError(f"{where} has no {noun} {name!r}", fix=fix)
