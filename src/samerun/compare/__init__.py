"""Two checkpoints, or two traces, become findings."""
