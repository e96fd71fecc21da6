"""The `fluxsched` command."""
