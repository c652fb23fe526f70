"""Pickles as plain data. Nothing that a file names is imported or called."""
