"""One small file per command. The command line holds no logic."""
