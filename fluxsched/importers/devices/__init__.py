"""Each vendor's devices on this host: how they are found, and how a process is kept to some of them.

NVIDIA and AMD are built in, and plugins add others. It imports from `formats` and the rest of `importers`.
"""
