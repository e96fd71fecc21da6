"""Where a daemon's sockets are, and who may talk over them. It imports no sibling but `schema`."""
