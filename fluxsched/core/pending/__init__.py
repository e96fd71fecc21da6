"""The entries that wait, in order: each is a job, or a gang that has assembled.

Entries of one shape form a class, and classes that can use the same nodes a pool. So a free looks at a few
classes, however many jobs wait.

With accounts, a class is a tree of lines, one for each account.

It may import `accounts`, `matching`, `resources` and `model`.
"""
