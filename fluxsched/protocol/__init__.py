"""RFC 3 messages and the RFC 27/28 conversation, without I/O."""
