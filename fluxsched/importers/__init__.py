"""Reads other tools' files, and this host, into resource sets and jobspecs."""
