"""Carries out the policies: tries the waiting entries in order, and starts those that delay no plan.

The agenda keeps track of which classes are worth a try. A `Backfill` says whether an entry may start out of
turn. All of it but the planned starts is a cache, which can be made anew from the timeline and the queue.

It may import `policies`, `timeline`, `pending`, `matching`, `resources` and `model`.
"""
