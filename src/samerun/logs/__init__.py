"""One file per metric log format."""
