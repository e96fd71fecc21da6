"""Serves the clients' methods. It imports `schema` and `transport`, and never `client`."""
