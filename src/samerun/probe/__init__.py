"""What runs inside the user's process.

That interpreter may lack samerun, so `boot/sitecustomize.py` loads this folder by its path, under another name.
Hence these modules import each other relatively, and otherwise only the standard library (of Python 3.10).
Only a framework's own package, such as `torch/`, imports that framework.
"""
