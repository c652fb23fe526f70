"""The caller's end: start the host, send it jobs, and leave no process behind. This end imports no torch."""

import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from samerun.core.errors import UsageError
from samerun.launch.ranks.job import JobOutcome, RankJob
from samerun.launch.tree import Tree
from samerun.probe.torch_version import refusal

_HOST = "import sys; sys.path[:] = sys.argv[3:]; from samerun.launch.ranks.host import main; main(*sys.argv[1:3])"
_IMPORT_SECONDS = 600
_FIXED = {
    # A process that has started OpenMP's threads or CUDA cannot be forked.
    **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}


class Launcher:
    """Runs jobs one after another, each in fresh ranks. Use it in a `with`, or call `close`.

    The host starts on `imports` at once, while the caller goes on.
    """

    def __init__(self, imports: Sequence[str] = (), *, hash_seed: int | None = None) -> None:
        _require_torch()
        self._fixed = _FIXED if hash_seed is None else {**_FIXED, "PYTHONHASHSEED": str(hash_seed)}
        self._preloading = True
        self._start(imports)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()

    def run(
        self,
        work: str,
        *arguments: object,
        world: int,
        timeout: float,
        backend: str | None = "auto",
        imports: Sequence[str] = (),
        gpus_needed: int = 0,
    ) -> JobOutcome:
        """Call `work`, a "module:function", as `work(rank, *arguments)` on `world` ranks.

        Ranks get this process's environment, folder and import path as they are now. Each stage that the work enters
        has `timeout` seconds. With no `backend` they get no process group, only the variables that torchrun sets.
        They use GPUs if there is one for each, and at least `gpus_needed`.
        """
        job = RankJob(
            work=work,
            arguments=pickle.dumps(arguments),
            world=world,
            gpus_needed=max(world, gpus_needed),
            timeout=timeout,
            backend=backend,
            imports=[work, *imports],
            environment=self._environment(),
            folder=os.getcwd(),
            path=sys.path,
        )
        try:
            return self._run(job)
        except BaseException:
            self.close()  # the host may be in the middle of the job; the next one starts another
            raise

    def _run(self, job: RankJob) -> JobOutcome:
        if self._connection.closed:
            self._start(())
        if not self._accepts(job):
            # An import started a thread or CUDA, or ended the host. From now on each rank imports for itself.
            self.close()
            self._preloading = False
            self._start(())
            if not self._accepts(job):
                raise self._lost()
        try:
            outcome: JobOutcome = self._connection.recv()
        except (EOFError, ConnectionError):
            raise self._lost() from None
        return outcome

    def _start(self, imports: Sequence[str]) -> None:
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samerun-ranks-")))
            self._connection, theirs = multiprocessing.Pipe()
            stack.callback(self._connection.close)
            with theirs, open(self._folder / "host.log", "wb") as log:
                command = [sys.executable, "-P", "-c", _HOST, str(theirs.fileno()), str(self._folder), *sys.path]
                files = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "pass_fds": [theirs.fileno()]}
                stack.enter_context(Tree(command, env=self._environment(), **files))
            self._connection.send(list(imports) if self._preloading else None)
            self._stack = stack.pop_all()

    def _accepts(self, job: RankJob) -> bool:
        try:
            self._connection.send(job if self._preloading else dataclasses.replace(job, imports=[]))
            return self._connection.poll(_IMPORT_SECONDS) and bool(self._connection.recv())
        except (EOFError, OSError):
            return False

    def _environment(self) -> dict[str, str]:
        # Ranks share one machine, whose own name need not resolve.
        interfaces = {}
        for _, name in socket.if_nameindex():
            if name in ("lo", "lo0"):
                interfaces = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
        # Deterministic mode needs this from before CUDA starts.
        return {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **os.environ, **interfaces, **self._fixed}

    def _lost(self) -> UsageError:
        lines = (self._folder / "host.log").read_text(errors="replace").splitlines()
        return UsageError(f"the process that starts the ranks ended: {lines[-1] if lines else 'it gave no reason'}")


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("starting ranks needs PyTorch", fix="Install samerun in your training environment.")
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a source tree has no metadata
        reason = refusal(importlib.metadata.version("torch"))
        if reason:
            raise UsageError(reason)
