"""This folder goes first on the command's PYTHONPATH, so it must hold nothing but `sitecustomize`."""
