"""Makes room for a waiting entry by ending, pausing or hibernating jobs that have agreed to it.

The entry is then nominated: it leaves the queue, and its room is kept for it as its victims give way.

It may import `gangs`, `jobs` and all that `jobs` may.
"""
