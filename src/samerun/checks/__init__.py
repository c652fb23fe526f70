"""One module or folder per command: each returns a Report."""
