"""Answers that only read: status, estimates, reasons and `why`.

Long work yields after each slice, and events may come in between. So it first takes one `PlanInput`, without
yielding, and then reads nothing that those events change. Its caller gives it up if the core's `epoch` rises.
One that a client waits for takes a `Late`, and answers with what it has once that says so.

It may import every other part of the core.
"""
