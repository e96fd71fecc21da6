"""Finds a placement for a request in what is free, or proves that there is none.

A request becomes a `Shape`: needs that are tied to the nodes which could hold them. One need is placed by
best fit, or where it wastes least once GPUs are shared, and unlike needs by a bounded search. Backfill, gangs
and preemption all ask this one matcher, and it leaves their view as it was.

It may import `core.resources`, `core.model` and `formats`.
"""
