"""Who holds what: teams with quotas, users with caps, and the decayed usage that orders both.

Accounts form a tree, and a job belongs to one leaf of it. Each account has gauges, which count what is held
against a quota, a limit or a cap. From them follow a job's standing (within quota, borrowing or barred) and
whom it may preempt. It may import `model`, `resources` and `matching`.
"""
