"""A run's folder as its saves: which files are one save, at which step, and whether it is finished."""
