"""The seal file: write it, find it, check a range against it."""
