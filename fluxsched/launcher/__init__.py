"""Executes a user's batch work on one host. It may import `runner`, `api` and what lies below them.

    launcher  one for each user. It waits for the daemon's word that jobs hold resources, and forks keepers.
    keeper    claims a job, runs its command as `run` does, reports its end, and claims the next.

The daemon stores a claim before the keeper hears of it, and gives a job to one claim only, so nothing runs
twice. A keeper has a session and a connection of its own, so its job outlives the launcher and the daemon.
A result that the daemon cannot hear goes into a receipt on disk. The launcher passes on the receipts of dead
keepers; where there is none it kills what is left of the job, and reports the attempt as lost.
"""
