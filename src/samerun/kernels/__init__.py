"""The hot loops: one C file, and its NumPy twin."""
