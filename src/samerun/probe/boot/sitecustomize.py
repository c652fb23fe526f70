"""Python imports this at start-up. It starts the probe, then runs the `sitecustomize` that it hides."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: "importlib.machinery.ModuleSpec | None") -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    if "SAMERUN_PROBE" in os.environ and sys.version_info[:2] >= (3, 10):
        _execute(importlib.util.spec_from_file_location("_samerun_probe", f"{os.path.dirname(_HERE)}/__init__.py"))
        importlib.import_module("_samerun_probe.start").start()
    elsewhere = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere))


if __name__ == "sitecustomize":
    _start()
