"""Gives the core a link, a clock and a disk, and runs its slow work in slices between turns.

A `Session` is one conversation with a job manager, and `SchedulerService` makes one after another. Of
`daemon` it imports nothing else.
"""
