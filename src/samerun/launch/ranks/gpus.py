"""What the host needs to know about GPUs, asked in a forked child.

Where NVML cannot count them, as under MIG, torch asks the CUDA runtime. No later fork of that process can use CUDA.
"""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist

from samerun.launch.ranks.job import RankJob


def device_for(job: RankJob) -> str:
    """The device type of the job's ranks: "cuda" if its backend allows that and there are enough GPUs, or "cpu"."""
    wants_nccl = job.backend is not None and (job.backend == "auto" or "nccl" in job.backend)
    if not wants_nccl or not dist.is_nccl_available():
        return "cpu"

    def has_enough() -> bool:
        os.environ.clear()
        os.environ.update(job.environment)
        return torch.cuda.device_count() >= job.gpus_needed

    return "cuda" if _ask_child(has_enough) else "cpu"


def forks_lose_cuda() -> bool:
    """True if this process has started the CUDA runtime, which merely counting GPUs can do."""
    return torch.cuda._is_compiled() and _ask_child(torch.cuda._is_in_bad_fork)


def _ask_child(question: Callable[[], bool]) -> bool:
    """The answer in a fork of this process. An error there is a no."""
    pid = os.fork()
    if pid == 0:
        answer = False
        try:
            answer = question()
        finally:
            os._exit(0 if answer else 1)
    return os.waitpid(pid, 0)[1] == 0
