"""Starting real ranks for many jobs, with one import of torch.

A `Launcher` starts one host process, which imports torch and other installed libraries, and forks fresh ranks for each
job. The user's own code only ever runs in a rank, so it finds the rank's environment and may start threads or CUDA.
"""

from samerun.launch.ranks.imports import imports_of
from samerun.launch.ranks.job import Failure, JobOutcome
from samerun.launch.ranks.launcher import Launcher

__all__ = ["Failure", "JobOutcome", "Launcher", "imports_of"]
