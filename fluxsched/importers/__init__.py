"""Reads other tools' files, and this host, into resource sets and jobspecs.

Each source of hardware gives a `Node`, and nodes become an R with a `scheduling` key. It imports only from
`formats`.
"""
