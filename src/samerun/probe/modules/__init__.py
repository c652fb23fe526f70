"""What `locate` runs inside the two programs, whatever their framework. It needs NumPy.

In A, a `ModuleRecorder` stores each value that crosses a module's boundary. In B, a `ModuleFollower` measures each such
value against A's, and then puts A's in its place, so that every fault stands alone. A framework's own package tells
either of them what happens, through the methods of `ModuleWatcher` and the types in `interface`.
"""
