"""A cluster scheduler. The public names are in `fluxsched.client` and `fluxsched.plugins`."""
