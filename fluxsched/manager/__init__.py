"""The embedded job manager and its store."""
