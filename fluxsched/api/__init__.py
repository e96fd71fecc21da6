"""The clients' JSON-RPC methods: their messages, the server and the Python client."""
