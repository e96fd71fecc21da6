"""The plain data that the other parts exchange: events, decisions, settings, placements and job states.

It may import only `formats`.
"""
