"""Takes each event to the parts that it concerns, and drives their work within a turn's budget.

It may import every part of the core but `queries`.
"""
