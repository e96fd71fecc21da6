"""One file for each kind of job manager: how the daemon reaches it, and what it adds to the daemon.

Each is a subclass of `interface.JobManager`, and only the one in use is imported. They may import the rest
of `daemon`, but not `app`.
"""
