"""`fluxsched run`: executes one command under a lease.

    front     the process that the user started. It stays in the terminal's job, and passes signals on.
    keeper    its child, in a process group of its own. It holds the lease, and adopts the command's orphans.
    command   the keeper's child, in the front's process group, so that the terminal treats it as usual.

Ctrl-Z does not reach the keeper, which goes on answering the daemon. If either of the first two is killed,
the other kills the command's processes. `launcher` shares the supervisor and the start of a command.

It may import `api` and what lies below it.
"""
