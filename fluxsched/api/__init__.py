"""The clients' JSON-RPC methods: schema/ types them, transport/ carries them.

server/ and client/ are the two ends. It may import `protocol` and what lies below it.
"""
