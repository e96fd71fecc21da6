"""Jobs that start together or not at all. A gang that has assembled is one entry in the queue.

It may import `jobs` and all that `jobs` may.
"""
