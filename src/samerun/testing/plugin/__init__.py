"""What the pytest plugin loads on first use. Its entry point is the top-level module `_samerun_pytest`."""
