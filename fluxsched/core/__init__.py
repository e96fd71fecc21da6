"""The deterministic core: events in, decisions out. No sockets, clock, threads or randomness."""
