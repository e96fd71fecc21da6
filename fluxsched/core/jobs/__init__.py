"""The jobs that the core knows, each in one state, and the steps by which a job holds and frees.

It may import `planning`, `policies`, `timeline`, `pending`, `accounts`, `matching`, `resources` and `model`.
"""
