"""Which modules the host imports for the ranks: installed libraries, and never the user's own code."""

import ast
import contextlib
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from samerun.launch.ranks.stacks import OUR_FOLDER

_LIBRARY_FOLDERS = (OUR_FOLDER, sysconfig.get_path("stdlib"))


def imports_of(file: Path) -> list[str]:
    """What a script, and the modules beside it that it uses, import at their top level: "module" or "module:name"."""
    found: list[str] = []
    files = [file]
    for current in files:
        for name in _top_level_imports(current):
            stem = file.parent.joinpath(*name.partition(":")[0].split("."))
            beside = [path for path in (stem.with_suffix(".py"), stem / "__init__.py") if path.is_file()]
            files += [path for path in beside if path not in files]
            if not beside:
                found.append(name)
    return list(dict.fromkeys(found))


def preload(names: Iterable[str]) -> None:
    """Import those that are installed libraries. Errors are ignored: the rank that needs the module reports them."""
    for name in names:
        module, _, attribute = name.partition(":")
        with contextlib.suppress(Exception, SystemExit):
            if module in sys.modules or _is_installed(importlib.util.find_spec(module.partition(".")[0])):
                __import__(module, fromlist=[attribute] if attribute else [])


def imported_since(before: set[str]) -> list[str]:
    specs = {name: _spec(module) for name, module in list(sys.modules.items()) if name not in before}
    return [name for name, spec in specs.items() if _is_installed(spec) and not name.endswith("__main__")]


def is_installed(file: str) -> bool:
    return "-packages/" in file or file.startswith(_LIBRARY_FOLDERS)


def _spec(module: object) -> object:
    # A lazy module would import all that it stands for at an ordinary look-up.
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(module, "__spec__")
    return None


def _is_installed(spec: object) -> bool:
    return is_installed(str(getattr(spec, "origin", "")))


def _top_level_imports(file: Path) -> list[str]:
    try:
        statements = ast.parse(file.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []
    names = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            names += [f"{statement.module}:{alias.name}" for alias in statement.names]
    return names
