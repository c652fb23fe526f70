"""The probe's entry point. It runs in every Python process of the job, so it imports little at first."""

import atexit
import functools
import gc
import importlib
import os
import random
import sys
from collections.abc import Callable
from typing import Any

from .journal import Journal
from .patching import after_import, wrap
from .plan import ModulePlan, Plan, current_plan
from .sites import direct_site
from .updates import Updates

FRAMEWORKS = ("torch", "jax")
"""Each has a package of that name here, whose `install(module, updates)` is called once the job has imported it."""


def start() -> None:
    plan = current_plan()
    if plan.seed is not None:
        _be_deterministic(plan, plan.seed)
    if plan.trace and not (plan.modules and plan.modules.is_launched):
        _record(plan, Journal(plan.trace))
    if plan.modules:
        _watch_modules(plan.modules)


def _be_deterministic(plan: Plan, seed: int) -> None:
    from .determinism import seed_torch, switch_torch

    def prepare(torch: Any) -> None:
        if not plan.seeds_only:
            switch_torch(torch, warn_only=plan.warn_only, fill_memory=plan.fill_memory)
        seed_torch(torch, seed)

    random.seed(seed)
    os.register_at_fork(after_in_child=lambda: random.seed(seed))  # Python would reseed a forked rank at random
    after_import("numpy.random", lambda module: module.seed(seed))
    after_import("torch", prepare)


def _watch_modules(plan: ModulePlan) -> None:
    @functools.cache
    def session() -> Any:
        return importlib.import_module(f"{__package__}.modules.session").Session(plan)

    def attach(framework: str, module: Any) -> None:
        try:
            importlib.import_module(f"{__package__}.{framework}.modules").install(session())
        except Exception as error:
            print(f"samerun: cannot watch the modules: {type(error).__name__}: {error}", file=sys.stderr)

    for framework in FRAMEWORKS:
        after_import(framework, functools.partial(attach, framework))


def _record(plan: Plan, journal: Journal) -> None:
    updates = Updates(plan, journal)

    def attach(framework: str, module: Any) -> None:
        with journal.guard():
            importlib.import_module(f"{__package__}.{framework}").install(module, updates)
        _freeze_imported_objects()

    def entropy(original: Callable[..., Any], *args: Any) -> Any:
        if site := direct_site():
            journal.once("entropy", text=site)
        return original(*args)

    def seed(original: Callable[..., Any], generator: Any, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        if a is None and (site := direct_site()):
            journal.once("entropy", text=site)
        return original(generator, a, *args, **kwargs)

    for framework in FRAMEWORKS:
        after_import(framework, functools.partial(attach, framework))
    # NumPy seeds a generator that was given no seed from `random._urandom`.
    wrap(random, "_urandom", entropy)
    wrap(random.Random, "seed", seed)


@functools.cache  # by a second framework's import, the job may have made models
def _freeze_imported_objects() -> None:
    """Hide a framework's objects from the garbage collector, which would spend a tenth of a short job on them."""
    gc.freeze()
    atexit.register(gc.unfreeze)  # or a file that the job never closes might not be flushed
    atexit.register(gc.disable)  # Python then collects once as it ends, and not twice
