"""User names and ids."""

import pwd

from fluxsched.formats.errors import FormatError, quoted


def user_id(name: str) -> int:
    """The id of a user, given by name or by number."""
    if name.isascii() and name.isdigit() and len(name) <= 10:
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        raise FormatError(f"there is no user {quoted(name)} on this host: give a name or a number") from None
