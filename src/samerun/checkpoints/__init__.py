"""Two checkpoints in, findings out: pair the keys, measure the tensors, explain those that differ."""

from samerun.checkpoints.comparison import Comparison, compare
from samerun.checkpoints.options import Options

__all__ = ["Comparison", "Options", "compare"]
