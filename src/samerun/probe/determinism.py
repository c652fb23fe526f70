"""Deterministic mode: the variables that must be set before a process starts, then torch's switches and the seeds."""

import importlib
import importlib.util
import os
import random
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

_CUBLAS = "CUBLAS_WORKSPACE_CONFIG"
_OWN_WORKSPACES = "2.10.0a0"  # from this version on, torch keeps cuBLAS deterministic without the variable
_XLA_FLAG = "--xla_gpu_deterministic_ops"

# Each variable's deterministic values (the first is ours), and what happens with any other.
_SWITCHES = {
    _CUBLAS: ((":4096:8", ":16:8"), "cuBLAS may pick another kernel when streams share a workspace"),
    "NCCL_ALGO": (("Ring", "CollnetDirect", "CollnetChain", "^NVLS"), "NCCL may add in another order"),
    "NVTE_ALLOW_NONDETERMINISTIC_ALGO": (("0",), "TransformerEngine may use nondeterministic kernels"),
    "OMP_DYNAMIC": (("FALSE",), "OpenMP may change the number of threads, and so the order of sums"),
    "MKL_DYNAMIC": (("FALSE",), "MKL may change the number of threads, and so the order of sums"),
}


def environment(seed: int, current: Mapping[str, str]) -> dict[str, str]:
    """The variables to add to `current`. A value that the user set stays."""
    if not 0 <= seed < 2**32:
        raise ValueError(f"the seed must be between 0 and {2**32 - 1}, not {seed}")
    threads = current.get("OMP_NUM_THREADS") or current.get("MKL_NUM_THREADS") or "1"
    wanted = {name: values[0] for name, (values, _) in _SWITCHES.items()}
    wanted |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    wanted["PYTHONHASHSEED"] = str(seed)
    added = {name: value for name, value in wanted.items() if not current.get(name)}
    flags = current.get("XLA_FLAGS", "")
    if "deterministic_ops" not in flags:
        added["XLA_FLAGS"] = f"{flags} {_XLA_FLAG}=true".strip()
    return added


def conflicts(current: Mapping[str, str]) -> list[str]:
    """A sentence for each of the user's own values that breaks determinism."""
    broken = {
        name: risk
        for name, (values, risk) in _SWITCHES.items()
        if current.get(name) and not _is_among(current[name], values)
    }
    if current.get("PYTHONHASHSEED") == "random":
        broken["PYTHONHASHSEED"] = "the order of sets changes from run to run"
    if "deterministic_ops=false" in current.get("XLA_FLAGS", "").lower():
        broken["XLA_FLAGS"] = "XLA may use nondeterministic kernels"
    return [f"{name}={current[name]} is kept, but {risk}." for name, risk in broken.items()]


def _is_among(given: str, values: tuple[str, ...]) -> bool:
    """NCCL takes a list, in any case. After a ^ it names what is left out, and more may be."""
    known, items = {value.lower() for value in values}, given.lower().replace(" ", "").split(",")
    if given.startswith("^"):
        return any(f"^{item.removeprefix('^')}" in known for item in items)
    return known.issuperset(items)


def switch_torch(torch: Any, *, warn_only: bool, fill_memory: bool) -> None:
    torch.use_deterministic_algorithms(True, warn_only=warn_only)
    torch.utils.deterministic.fill_uninitialized_memory = fill_memory
    torch.backends.cudnn.deterministic = True
    # Benchmarking picks kernels by how fast they happened to run.
    torch.backends.cudnn.benchmark = False


def seed_torch(torch: Any, seed: int) -> None:
    """`torch.manual_seed`, but it cannot undo a later `torch.cuda.set_rng_state`.

    Until CUDA starts, torch queues both calls, and then runs the seeds last. Here the seed takes its turn.
    """
    torch.manual_seed(seed)
    cuda = torch.cuda
    if not cuda.is_initialized() and cuda._is_compiled():
        cuda._queued_calls.extend(call for call in cuda._lazy_seed_tracker.get_calls() if call)
        cuda._lazy_seed_tracker = type(cuda._lazy_seed_tracker)()


def deterministic(seed: int = 0, *, warn_only: bool = False, fill_memory: bool = True) -> ExitStack:
    """Make this process deterministic from now on. Used in a `with`, it restores everything at the end.

    With `warn_only`, an op that has no deterministic kernel warns instead of raising. `fill_memory=False` stops torch
    from filling uninitialised memory. PYTHONHASHSEED reaches child processes only; `samerun run` sets it in time.
    """
    added = environment(seed, os.environ)
    torch, numpy = _installed("torch"), _installed("numpy")
    if torch and _CUBLAS in added and torch.cuda.is_initialized() and torch.__version__ < _OWN_WORKSPACES:
        raise RuntimeError(
            f"CUDA has already started without {_CUBLAS}, so cuBLAS cannot be made deterministic. Call "
            "samerun.deterministic() before the first use of CUDA, or start the command with `samerun run --`."
        )
    for conflict in conflicts(os.environ):
        warnings.warn(conflict, stacklevel=2)

    undo = ExitStack()
    undo.callback(_restore_environment, {name: os.environ.get(name) for name in added}, torch)
    os.environ.update(added)
    undo.callback(random.setstate, random.getstate())
    random.seed(seed)
    if numpy:
        undo.callback(numpy.random.set_state, numpy.random.get_state())
        numpy.random.seed(seed)
    if torch:
        _remember_torch(torch, undo)
        switch_torch(torch, warn_only=warn_only, fill_memory=fill_memory)
        if os.environ["OMP_NUM_THREADS"].isdigit():
            torch.set_num_threads(int(os.environ["OMP_NUM_THREADS"]))
        seed_torch(torch, seed)
    return undo


def _installed(name: str) -> Any:
    return importlib.import_module(name) if importlib.util.find_spec(name) else None


def _remember_torch(torch: Any, undo: ExitStack) -> None:
    undo.callback(
        torch.use_deterministic_algorithms,
        torch.are_deterministic_algorithms_enabled(),
        warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    for owner, name in (
        (torch.utils.deterministic, "fill_uninitialized_memory"),
        (torch.backends.cudnn, "deterministic"),
        (torch.backends.cudnn, "benchmark"),
    ):
        undo.callback(setattr, owner, name, getattr(owner, name))
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    undo.callback(torch.set_rng_state, torch.get_rng_state())
    if torch.cuda.is_initialized():
        undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _restore_environment(before: dict[str, str | None], torch: Any) -> None:
    for name, value in before.items():
        if name == _CUBLAS and torch and torch.cuda.is_initialized():
            continue  # CUDA started with it, so it stays in force, and the next call must be able to tell.
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
