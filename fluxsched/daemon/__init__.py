"""The asyncio process around the core: links, sockets, configuration and metrics."""
