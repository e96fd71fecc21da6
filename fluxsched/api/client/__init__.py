"""The Python client. It imports `schema` and `transport`, and never `server`."""
