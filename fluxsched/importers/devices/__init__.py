"""Device plugins: each finds one vendor's GPUs on this host."""
