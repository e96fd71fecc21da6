"""Who holds what until when, what is set aside, and what is planned.

A plan is a time and a witness: one placement that works then. Only a free returns resources; a time limit
only informs the plan.

It may import `pending`, `matching`, `resources` and `model`.
"""
