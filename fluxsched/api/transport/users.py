"""User names and ids."""

import pwd
import socket
import struct

from fluxsched.formats.errors import FormatError, quoted

_CREDENTIALS = struct.Struct("iII")


def peer_user(connected: socket.socket) -> int:
    """Who is at the other end of a Unix socket, by the kernel's word."""
    credentials = connected.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def user_id(name: str) -> int:
    """The id of a user, given by name or by number."""
    if name.isascii() and name.isdigit() and len(name) <= 10:
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        raise FormatError(f"there is no user {quoted(name)} on this host: give a name or a number") from None
