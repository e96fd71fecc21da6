"""Counts what the daemon does, for Prometheus. Of its siblings it imports only `service`."""
