"""Who goes first, and who may go out of turn: one class for each policy, and the queues that use them.

A policy only states its rules. `planning` carries them out, for all queues at once. No code outside this
package tests a policy's name.

It may import `pending`, `matching`, `resources` and `model`.
"""
