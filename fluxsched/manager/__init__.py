"""The embedded job manager: it keeps the jobs, and is one more RFC 27/28 peer of a scheduler.

    lifecycle    a job's life, with no I/O or clock; intake, launching, retrying and scaling build on it
    manager      adds the inventory, recovery and the timers
    job_index    the active jobs, and what has changed; lookup also finds those that have ended
    withholding  why a waiting job is kept from the scheduler: a hold, dependencies (gates), its array (tasks)
    peer         tells the scheduler the difference between what it knows and how the jobs stand
    store        jobs.sqlite, one transaction for each batch of changes
    service      runs all that on an event loop; methods/ are what clients call

It executes nothing. It may import `api` and what lies below it.
"""
