"""Reports become text. Only this package and the command line print."""
